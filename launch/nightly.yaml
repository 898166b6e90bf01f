# For `dist-iova nightly`. Only `log` and `root` are needed; each is a path or an s3:// address.
log: events/            # all the events to train on, not only tonight's
root: nightly
prepare: {min_user: 2}  # these three take the keywords of dist_iova.prepare, train and recommend
train: {workers: 1}
recommend: {k: 100}
gate: {events: 0.1, score: auto}
keep: 7
