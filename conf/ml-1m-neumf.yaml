# NeuMF on MovieLens-1M, as chosen on its validation split.
model:
  name: neumf
  negatives: 4
  penalty: 0.01
train:
  patience: 5
