"""`sched-jax figures`: each figure as PNG and PDF, with its data."""

from omegaconf import DictConfig

from sched_jax import make_policy, make_scenario
from sched_jax.errors import check_choice, check_flag
from sched_jax.io.folders import staged
from sched_jax.learn.dars.strip import denoising_steps
from sched_jax.policies.dars.policy import Dars
from sched_jax.report.denoising import plot_denoising

from .common import new_file, settings, show


def run(config: DictConfig) -> None:
    values = settings(config, ("figure", "seed", "out", "overwrite"))
    check_choice("figure", values["figure"], ("all", "denoising"))
    path = new_file(values["out"], "denoising.png", check_flag("overwrite", values["overwrite"]))
    dars = make_policy("dars", "pollux")
    assert isinstance(dars, Dars)
    steps = denoising_steps(make_scenario("pollux"), dars, values["seed"])
    figure = plot_denoising(steps)
    with staged(path.parent, marker=path.name) as scratch:
        figure.savefig(scratch / path.name, dpi=110)
        figure.savefig(scratch / "denoising.pdf")
        steps.to_csv(scratch / "denoising.csv", index=False)
    show(f"Wrote {path}, with a PDF and the data beside it")
