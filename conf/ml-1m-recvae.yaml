# RecVAE on MovieLens-1M, as chosen on its validation split.
model:
  name: recvae
  gamma: 0.007
  dropout: 0.5
train:
  patience: 6
