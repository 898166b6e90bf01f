# EVCF at its authors' size (H+Vamp, gated, of depth 2), with the settings of their published example.
# The model `evcf` by itself is a third as wide and has 128 pseudo-users, which makes it much cheaper.
model:
  name: evcf
  encoder_layers: [600, 600]
  latent: 200
  lower_latent: 200
  lower_width: 600
  decoder_layers: [600]
  pseudo_users: 1000
  dropout: 0.5
  beta: 0.3
  warmup_epochs: 100
  optimizer: {learning_rate: 0.0005}
train:
  batch_size: 200
