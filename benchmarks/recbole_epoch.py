"""RecBole's half of versus_recbole.py: prints the seconds of its faster epoch of two, on shape/shape.inter."""

import time

from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.general_recommender.multivae import MultiVAE
from recbole.trainer import Trainer

SETTINGS = {
    "data_path": ".",
    "load_col": {"inter": ["user_id", "item_id"]},
    "mlp_hidden_size": [600],
    "latent_dimension": 256,  # means and variances together
    "train_batch_size": 500,
    "train_neg_sample_args": None,
    "eval_args": {"split": {"RS": [1.0, 0.0, 0.0]}},
    "show_progress": False,
}


def main() -> None:
    config = Config(model=MultiVAE, dataset="shape", config_dict=SETTINGS)
    batches = data_preparation(config, create_dataset(config))[0]
    trainer = Trainer(config, MultiVAE(config, batches.dataset).to(config["device"]))
    times = []
    for epoch in range(2):
        start = time.perf_counter()
        trainer._train_epoch(batches, epoch)
        times.append(time.perf_counter() - start)
    print(min(times))


if __name__ == "__main__":
    main()
