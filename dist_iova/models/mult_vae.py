"""Mult-VAE (Liang, Krishnan, Hoffman and Jebara, 2018): multinomial likelihood and an annealed KL weight."""

from pydantic import NonNegativeFloat

from dist_iova.models.vae import Vae, VaeSettings


class MultVaeSettings(VaeSettings):
    warmup_epochs: NonNegativeFloat = 10.0


class MultVae(Vae):
    Settings = MultVaeSettings
