# EASE on MovieLens-1M, as chosen on its validation split.
model:
  name: ease
