"""Finds the runs in a folder, to load them as one table or report on them."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import InputError
from ..io.folders import check_new, claimed, folders_with, staged
from ..report.curves import bands_of, draw_bands
from ..report.page import OWN_FILES, PAGE, Report
from ..report.plots import save
from ..report.sweep import Sweep
from .results import load_results, read_replicas, write_csv
from .run_file import RUN_FILE, read_run, write_run
from .trainings import curves_of, find_trainings

CURVES = "curves.csv"


def load_runs(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Loads one run, or all the runs of a sweep, as one table.

    Args:
        folder: The `out` of a run or a sweep.

    Returns:
        A data frame with a row for each run, policy and replica. Its columns are `run`, `policy`,
        each setting or knob that differs between the runs, `seed`, `replica` and the metrics.
    """
    sweep = Sweep.of(_read_all(Path(folder).expanduser()))
    if sweep.warning:
        warnings.warn(sweep.warning, stacklevel=2)
    return sweep.table


def write_report(folder: Path, out: Path, *, overwrite: bool) -> Report:
    """Reports on the runs in `folder`. A report elsewhere is replaced only with `overwrite`."""
    _check_folder(folder)  # before the claim makes it
    with claimed(out / RUN_FILE):
        return _write_report(folder, out, overwrite)


def _write_report(folder: Path, out: Path, overwrite: bool) -> Report:
    runs = _read_all(folder)
    is_own = out.resolve() == folder.resolve() and (len(runs) == 1 or "." not in runs)
    taken = [p for p in out.iterdir() if OWN_FILES.fullmatch(p.name)]
    if taken and not (is_own or overwrite):
        raise InputError(f"{taken[0]} exists; choose another out, or set overwrite=true")
    report = Report(runs, lambda name: load_results(folder / name))
    with staged(out, marker=PAGE) as scratch:
        report.write(scratch)
        with suppress(InputError):  # `out` need not hold a run
            if "files" in (run := read_run(out)):
                write_run(scratch, run)  # so that the new report does not pass for a damaged one
    return report


def has_runs(folder: Path) -> bool:
    return bool(folders_with(folder, RUN_FILE, "runs"))


def write_training_report(folder: Path, out: Path, *, overwrite: bool) -> pd.DataFrame | None:
    """Writes the learning curves of the trainings in `folder`, and gives their bands, if any."""
    _check_folder(folder)
    if (curves := curves_of(find_trainings(folder))).empty:
        return None
    bands = bands_of(curves)
    with claimed(out / CURVES):
        check_new(out / CURVES, overwrite=overwrite or out.resolve() == folder.resolve())
        with staged(out, marker=CURVES) as scratch:
            write_csv(bands, scratch / CURVES)
            caption = ["Means over the seeds of training, with 95% intervals."]
            png = save(draw_bands(bands), scratch / "curves.pdf", caption)
            (scratch / "curves.png").write_bytes(png)
    return bands


def _check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")


def _read_all(folder: Path) -> dict[str, tuple[dict[str, Any], pd.DataFrame]]:
    _check_folder(folder)
    found = folders_with(folder, RUN_FILE, "runs")
    if not found:
        raise InputError(f"{folder}: holds no run.json, in it or below it")
    return {path.relative_to(folder).as_posix(): read_replicas(path) for path in found}
