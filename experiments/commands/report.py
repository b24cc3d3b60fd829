"""`sched-jax report`: joins the runs under a folder into one report."""

from pathlib import Path

from omegaconf import DictConfig

from sched_jax import InputError
from sched_jax.errors import check_flag
from sched_jax.report.leaderboard import HEADER
from sched_jax.report.page import PAGE
from sched_jax.report.table import grid
from sched_jax.run.runs import write_report

from .common import show, warn
from .config import keys_of, settings

_COLUMNS_SHOWN = 4


def run(config: DictConfig) -> None:
    values = settings(config, keys_of("report"))
    if not values["runs"]:
        raise InputError("give runs=DIR, the out of a run or a sweep")
    runs, out = (
        Path(str(path)).expanduser() for path in (values["runs"], values["out"] or values["runs"])
    )
    report = write_report(runs, out, overwrite=check_flag("overwrite", values["overwrite"]))
    warn(report.sweep.warning)
    for title, rows in report.boards.items():
        table = grid(HEADER[:_COLUMNS_SHOWN], [row[:_COLUMNS_SHOWN] for row in rows])
        show(f"{title}\n{table}\n".lstrip("\n"))
    show(f"Wrote {out / PAGE} from {len(report.runs):,} runs, with PDF plots and leaderboard.tex")
