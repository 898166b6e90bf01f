# CDAE on MovieLens-1M, as chosen on its validation split.
model:
  name: cdae
  width: 128
  dropout: 0.5
train:
  patience: 10
