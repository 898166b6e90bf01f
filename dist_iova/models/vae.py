"""The variational autoencoder that Mult-VAE and IOVA-CF share."""

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from dist_iova.config import Fraction, Likelihood, ModelSettings, OptimizerSettings
from dist_iova.data.rows import Rows
from dist_iova.models.base import Carry, Figures, Model, Phase
from dist_iova.models.layers import Gaussian, tanh_layers
from dist_iova.ops.batch import Batch
from dist_iova.ops.layers import Bag, Catalogue, Head


class VaeSettings(ModelSettings):
    """As in the Mult-VAE paper, less its annealing. Each model overrides what validated better."""

    encoder_layers: tuple[PositiveInt, ...] = (600,)
    latent: PositiveInt = 200
    decoder_layers: tuple[PositiveInt, ...] = (600,)
    likelihood: Likelihood = "multinomial"
    dropout: Fraction = 0.5
    beta: NonNegativeFloat = 0.2
    warmup_epochs: NonNegativeFloat = 0.0
    optimizer: OptimizerSettings = OptimizerSettings()


class Autoencoder(nn.Module):
    def __init__(self, settings: VaeSettings, catalogue: Catalogue) -> None:
        super().__init__()
        encoder_widths = *settings.encoder_layers, 2 * settings.latent
        decoder_widths = settings.latent, *settings.decoder_layers
        self.bag = Bag(catalogue, encoder_widths[0])
        self.encoder = tanh_layers(catalogue, encoder_widths, tanh_first=True)
        self.decoder = tanh_layers(catalogue, decoder_widths)
        self.head = Head(catalogue, decoder_widths[-1], settings.likelihood)


class Vae(Model):
    """With a standard normal prior. A subclass brings another by overriding `divergence`."""

    def __init__(self, settings: VaeSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.settings = settings
        self.autoencoder = Autoencoder(settings, catalogue)

    @property
    def head(self) -> Head:
        return self.autoencoder.head

    def phases(self) -> list[Phase]:
        return [Phase("autoencoder", self.autoencoder, self.evidence_bound, self.settings.optimizer)]

    def embed(self, history: Rows) -> Tensor:
        network = self.autoencoder
        return network.decoder(network.encoder(network.bag.clean(history))[:, : self.settings.latent].contiguous())

    def evidence_bound(self, batch: Batch, carry: Carry) -> Figures:
        network, settings = self.autoencoder, self.settings
        posterior = Gaussian.from_halves(network.encoder(network.bag(batch, settings.dropout)))
        carry.update(mean=posterior.mean.detach(), deviation=posterior.deviation.detach())
        z = posterior.sample(batch.normal("z", settings.latent))
        divergence, figures = self.divergence(batch, posterior, z)
        reconstruction = network.head(network.decoder(z), batch)
        if settings.warmup_epochs:
            divergence = divergence * (batch.epochs / settings.warmup_epochs).clamp(max=1).float()
        return {"loss": reconstruction + settings.beta * divergence, "reconstruction": reconstruction, **figures}

    def divergence(self, batch: Batch, posterior: Gaussian, z: Tensor) -> tuple[Tensor, Figures]:
        """The mean KL from the posterior to the prior, and its terms for the log."""
        kl0 = batch.mean(posterior.kl_to_standard())
        return kl0, {"kl0": kl0}
