# MacridVAE on MovieLens-1M, as chosen on its validation split.
model:
  name: macridvae
  concepts: 7
  latent: 100
train:
  patience: 5
