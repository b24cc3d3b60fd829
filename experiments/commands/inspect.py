"""`sched-jax inspect`: describes a trace and a cluster without simulating."""

import json

from omegaconf import DictConfig

from sched_jax.errors import check_count, check_flag
from sched_jax.io.folders import staged
from sched_jax.report.inputs import plot_inputs
from sched_jax.scenario.inspection import inspect

from .common import new_file, show
from .config import keys_of, scenario_from, settings


def run(config: DictConfig) -> None:
    values = settings(config, keys_of("inspect"))
    path = new_file(values["out"], "inspect.json", check_flag("overwrite", values["overwrite"]))
    found = inspect(scenario_from(values), check_count("seed", values["seed"], 0, 2**32 - 1))
    with staged(path.parent, marker=path.name) as scratch:
        text = json.dumps(found.facts, indent=2, ensure_ascii=False)
        (scratch / path.name).write_text(text + "\n", encoding="utf-8", errors="replace")
        plot_inputs(found.jobs, found.gbps).savefig(scratch / "inspect.png", dpi=110)
    show(f"{found}\nWrote {path}, and inspect.png beside it")
