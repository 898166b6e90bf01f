# The study of Walker, Zhou, Baagyere, Ahene and Zhang (2022): eleven baselines, six variants and eight latent sizes.
# Book-Crossing cannot be fetched: give --data book-crossing=BX-Book-Ratings.csv.
title: The IOVA-CF paper
reference: IOVA-CF
metrics: [recall@50, recall@20, recall@100, ndcg@20, ndcg@50, ndcg@100, precision@20, precision@50, precision@100, ndcg@10]

data:
  ml-1m:
    fetch: ml-1m
    prepare: &protocol {user: 0, item: 1, rating: 2, min_rating: 3, min_user: 10, min_item: 10, split: per-user}
  book-crossing:
    log: BX-Book-Ratings.csv
    prepare: {<<: *protocol, encoding: latin-1}
  electronics: {fetch: amazon-electronics, prepare: *protocol}
  ml-10m: {fetch: ml-10m, prepare: *protocol}

# On MovieLens-1M most models have a recipe or defaults that were chosen on its validation split.
models:
  - {label: IOVA-CF, model: iova, tune: &search {trials: 10}, per_data: {ml-1m: {tune: null}}}
  - label: The paper's recipe # with Adam for its SGD, which does not train under its patience: see conf/iova-paper.yaml
    recipe: iova-paper
    group: paper
    tune:
      trials: 4
      space: {model.optimizer.learning_rate: {low: 0.0003, high: 0.003, log: true}, train.batch_size: [64, 128, 256]}
    settings: {model.latent: 100, model.beta: 1, model.dropout: 0.5}

  - {label: Pop, model: pop, group: baseline}
  - {label: BPR, model: bpr, group: baseline, tune: *search, per_data: {ml-1m: {recipe: ml-1m-bpr, tune: null}}}
  - {label: NeuMF, model: neumf, group: baseline, tune: *search, per_data: {ml-1m: {recipe: ml-1m-neumf, tune: null}}}
  - {label: WMF, model: wmf, group: baseline, tune: *search}
  - {label: ENMF, model: enmf, group: baseline, tune: *search, per_data: {ml-1m: {recipe: ml-1m-enmf, tune: null}}}
  - {label: CDAE, model: cdae, group: baseline, tune: *search, per_data: {ml-1m: {recipe: ml-1m-cdae, tune: null}}}
  - label: Mult-DAE
    model: mult-dae
    group: baseline
    tune: *search
    per_data: {ml-1m: {recipe: ml-1m-mult-dae, tune: null}}
  - label: Mult-VAE
    model: mult-vae
    group: baseline
    tune: *search
    per_data: {ml-1m: {recipe: ml-1m-mult-vae, tune: null}}
  - label: MacridVAE
    model: macridvae
    group: baseline
    tune: *search
    per_data: {ml-1m: {recipe: ml-1m-macridvae, tune: null}}
  - label: RecVAE
    model: recvae
    group: baseline
    tune: *search
    per_data: {ml-1m: {recipe: ml-1m-recvae, tune: null}, book-crossing: {tune: {trials: 4}}}
  - label: EVCF
    recipe: evcf-paper
    group: baseline
    tune: {trials: 4, space: {model.optimizer.learning_rate: {low: 0.0002, high: 0.002, log: true}}}
    settings: {model.latent: 200} # so that the search keeps its authors' size

  - {label: IOVA-CF untuned, model: iova, group: ablation}
  - {label: ML, model: iova-ml, group: ablation}
  - {label: G, model: iova-g, group: ablation}
  - {label: H, model: iova-h, group: ablation}
  - {label: A, model: iova-a, group: ablation}
  - {label: DD, model: iova-dd, group: ablation}
  - {label: noIOP, model: iova-noiop, group: ablation}

  - {label: Size, model: iova, group: latent, sweep: {model.latent: [32, 64, 96, 128, 160, 192, 224, 256]}}
