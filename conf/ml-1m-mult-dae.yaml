# Mult-DAE on MovieLens-1M, as chosen on its validation split.
model:
  name: mult-dae
  layers: [200]
  dropout: 0.5
train:
  patience: 10
