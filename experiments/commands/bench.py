"""`sched-jax bench`: speed and memory."""

import dataclasses
import sys

from omegaconf import DictConfig

from ..bench.agreement import DisagreementError
from ..bench.suite import Benchmark
from .common import show
from .config import settings


def run(config: DictConfig) -> None:
    keys = [field.name for field in dataclasses.fields(Benchmark)]
    try:
        for text in Benchmark(**settings(config, keys)).run():
            show(text)
    except DisagreementError as error:
        print(f"sched-jax: error: {error}", file=sys.stderr)
        sys.exit(1)
