# IOVA-CF as close to its paper's words as will train. docs/study.md gives the reasons.
# From the paper: the Bernoulli likelihood, latent size 100, β = 1, more discriminator steps than autoencoder steps,
# and a patience of 10 epochs.
# One departure: Adam, where the paper says "SGD". Plain SGD ranks like popularity for its first 50 epochs or so, and a
# patience of 10 stops it there.
# Not in the paper: the hidden layers, tanh, the normalised input and its dropout, which are Mult-VAE's; the
# discriminator's size and steps; output biases that start at the items' log-odds; and the limit on epochs.
# The paper tunes the learning rate and the batch size on validation, and so does the study `paper`.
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
  optimizer: {name: adam, learning_rate: 0.001}
  discriminator_optimizer: {name: adam, learning_rate: 0.001}
train:
  patience: 10
  epochs: 200
