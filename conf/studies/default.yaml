# The default model, untuned, against the strongest tuned baselines, and what each of its parts adds.
# Give the logs that cannot be fetched with --data NAME=PATH. Gowalla is LightGCN's train.txt, with its test.txt.
title: The default model
reference: iova-plus
metrics: [ndcg@10, recall@20]

data:
  ml-1m:
    fetch: ml-1m
    prepare: &protocol {user: 0, item: 1, rating: 2, min_rating: 3, min_user: 10, min_item: 10, split: per-user}
  book-crossing:
    log: BX-Book-Ratings.csv
    prepare: {<<: *protocol, encoding: latin-1}
  electronics: {fetch: amazon-electronics, prepare: *protocol}
  gowalla: {log: train.txt, test: test.txt, prepare: {split: per-user}} # a tenth of train.txt is held out for validation
  gowalla-whole: {log: train.txt, test: test.txt, prepare: {split: none}} # as published figures are made

models:
  - {label: iova-plus, model: iova-plus}

  - {label: EASE, model: ease, group: baseline, data: &tuned [ml-1m, book-crossing, electronics],
     tune: &search {trials: 10}, per_data: {electronics: {tune: null}}}
  - {label: Item-kNN, model: item-knn, group: baseline, data: *tuned, tune: *search,
     per_data: {electronics: {tune: {trials: 4}}}}
  - {label: WMF, model: wmf, group: baseline, data: *tuned, tune: *search}
  - {label: IOVA-CF, model: iova, group: baseline, data: *tuned, tune: *search,
     per_data: {ml-1m: {tune: null}, electronics: {tune: null}}}
  - {label: RecVAE, model: recvae, group: baseline, data: [ml-1m, book-crossing], tune: *search,
     per_data: {ml-1m: {recipe: ml-1m-recvae, tune: null}, book-crossing: {tune: {trials: 4}}}}
  - {label: MacridVAE, model: macridvae, group: baseline, data: *tuned, tune: *search,
     per_data: {ml-1m: {recipe: ml-1m-macridvae, tune: null}, electronics: {tune: null}}}

  - {label: No implicit prior, model: iova-plus, group: ablation, data: &parts [ml-1m, book-crossing],
     settings: {model.implicit_prior: false}}
  - {label: No averaging, model: iova-plus, group: ablation, data: *parts, settings: {model.averaged_epochs: 1}}
  - {label: Linear encoder, model: iova-plus, group: ablation, data: [ml-1m], settings: {model.depth: 0}}
  - {label: Autoencoder alone, model: iova-plus, group: ablation, data: *parts, settings: {model.share: 1}}
  - {label: Item-item alone, model: iova-plus, group: ablation, data: *parts, settings: {model.share: 0, train.epochs: 1}}
