# IOVA-CF as its paper words it. The paper gives no layer sizes or dropout: these are Mult-VAE's, on which it builds.
# It tunes the learning rate and the batch on validation, as the study `paper` does.
model:
  name: iova
  latent: 100
  encoder_layers: [600]
  decoder_layers: [600]
  likelihood: bernoulli
  dropout: 0.5
  beta: 1
  discriminator_steps: 3
  discriminator_layers: [256, 256]
  optimizer: {name: sgd, learning_rate: 0.03}
  discriminator_optimizer: {name: sgd, learning_rate: 0.03}
train:
  patience: 10
  epochs: 200
