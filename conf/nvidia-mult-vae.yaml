# Mult-VAE at the large-batch settings of NVIDIA's VAE-CF, for MovieLens-20M.
model:
  name: mult-vae
  encoder_layers: [600]
  latent: 200
  decoder_layers: [600]
  dropout: 0.5
  beta: 0.1
  warmup_epochs: 375  # 1,500 steps at the original's four steps an epoch
  optimizer: {name: adam, learning_rate: 0.004, betas: [0.9, 0.9], weight_decay: 0}
train:
  batch_size: 24576
  epochs: 400
  patience: 400
  head: exact
