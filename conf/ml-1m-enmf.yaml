# ENMF on MovieLens-1M, as chosen on its validation split.
model:
  name: enmf
  negative_weight: 0.48
  dropout: 0.3
train:
  patience: 10
