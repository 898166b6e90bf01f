title: Stored
seeds: [0, 1]
data:
  shop: {log: tuesday.csv}
models:
  - {label: Plus, model: iova-plus, settings: {train.epochs: 2, model.latent: 3, model.neighbours: 6, model.discriminator_layers: [4]}}
  - {label: EASE, model: ease, group: baseline, tune: {trials: 2}}
