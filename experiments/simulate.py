"""`sched-jax simulate`: one policy."""

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from .common import RUN_KEYS, run_and_save, settings


def run(config: DictConfig) -> float:
    """Returns the mean JCT, as the objective for Hydra's sweepers."""
    values = settings(config, ("policy", *RUN_KEYS))
    label = str(HydraConfig.get().runtime.choices["policy"])
    results = run_and_save(values, {label: values["policy"] or {}})
    return float(results.replicas["mean_jct"].mean())
