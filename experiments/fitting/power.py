"""The power of a busy GPU, from the measurements published with Zeus."""

from pathlib import Path

import pandas as pd

from sched_jax.io.table import read_table

# Our models, and the measured network that is nearest to each.
_NETWORKS = {
    "imagenet": "resnet50",
    "resnet50": "resnet50",
    "cifar10": "shufflenetv2",
    "bert": "bert_base_uncased",
    "bert_base": "bert_base_uncased",
    "deepspeech2": "deepspeech2",
    "ncf": "ncf",
}


def fit_power(folder: Path) -> dict[str, dict[str, int]]:
    """Gives each GPU type's mean watts without a power cap: by model, and over all networks."""
    fitted = {}
    for path in sorted(folder.glob("summary_power_*.csv")):
        table = read_table(path, {"zeus": ("network", "power_limit", "average_power")})
        cap, watts = table.numbers("power_limit"), pd.Series(table.numbers("average_power"))
        means = watts[cap == cap.max()].groupby(table.text("network")).mean()
        own = {model: means[network] for model, network in _NETWORKS.items() if network in means}
        own |= {"mean": means.mean(), "rated": cap.max()}
        fitted[path.stem.rpartition("_")[2]] = {key: round(value) for key, value in own.items()}
    return fitted
