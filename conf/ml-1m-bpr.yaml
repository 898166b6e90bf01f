# BPR on MovieLens-1M, as chosen on its validation split.
model:
  name: bpr
  factors: 64
  penalty: 0.005
train:
  patience: 10
