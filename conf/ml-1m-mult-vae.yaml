# Mult-VAE on MovieLens-1M, as chosen on its validation split.
model:
  name: mult-vae
  latent: 64
  beta: 0.5
