"""`sched-jax figures`: the papers' figures, each with its data."""

import dataclasses

from omegaconf import DictConfig

from sched_jax.backend.compiler import reusing_traces

from ..papers.gallery import Gallery
from .common import out_folder, show
from .config import settings


@reusing_traces()
def run(config: DictConfig) -> None:
    values = settings(config, [field.name for field in dataclasses.fields(Gallery)])
    values["out"] = out_folder(values["out"])
    for line in Gallery(**values).draw():
        show(line)
