# The dense baseline's Mult-VAE, for timing.
model:
  name: mult-vae
  encoder_layers: [600]
  latent: 128
  decoder_layers: [600]
  likelihood: multinomial
  dropout: 0.5
  beta: 0.2
  warmup_epochs: 0
  optimizer: {name: adam, learning_rate: 0.001, betas: [0.9, 0.999], weight_decay: 0}
train:
  batch_size: 500
  head: exact
