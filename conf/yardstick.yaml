# The dense baseline's IOVA-CF, for timing.
model:
  name: iova
  encoder_layers: [600]
  latent: 128
  decoder_layers: [600]
  likelihood: bernoulli
  dropout: 0.5
  beta: 0.2
  warmup_epochs: 0
  optimizer: {name: adam, learning_rate: 0.001, betas: [0.9, 0.999], weight_decay: 0}
  discriminator_layers: [256, 256]
  discriminator_optimizer: {name: adam, learning_rate: 0.001, betas: [0.9, 0.999], weight_decay: 0}
  autoencoder_steps: 1
  discriminator_steps: 3
train:
  batch_size: 500
  head: exact
