"""The names of the fields of `sacct` that a trace is made from."""

import re
from collections.abc import Sequence
from pathlib import Path

from ...errors import InputError
from .gres import ALLOCATED, REQUESTED

COMMAND = (
    "sacct -aXDP --format=JobID,JobName,User,Account,Partition,QOS,State,Submit,Eligible,Start,"
    "Elapsed,Timelimit,AllocTRES,ReqTRES,Constraints"
)
IDS = ("jobid", "jobidraw")
GPUS = (*ALLOCATED, REQUESTED)
CPUS = ("alloccpus", "ncpus")
DATES = ("submit", "eligible", "start", "end")
ELAPSED = ("elapsedraw", "elapsed")
LABELS = {"user": "user", "group": "jobname", "vc": "partition", "state": "state"}
LABELS |= {"tenant": "account", "qos": "qos"}
EMPTY_FOR_STEPS = ("user", "partition", "qos", "timelimit", REQUESTED)
_KEPT = {*IDS, *GPUS, *DATES, *ELAPSED, *LABELS.values(), *EMPTY_FOR_STEPS, "suspended", "cluster"}
_KEPT |= {"timelimitraw", "deadline", "constraints", "nnodes", "allocnodes", "exclusive", *CPUS}


def field_name(cell: str) -> str:
    return re.sub(r"%-?\d+$|[\W_]", "", cell.strip()).lower()


def is_header(names: Sequence[str]) -> bool:
    """Tells whether the names are sacct's: a job id, with one of Slurm's own fields beside it."""
    own = {*GPUS, *ELAPSED, *CPUS}
    ours = {"numgpus", "submittime"}
    return not set(names).isdisjoint(IDS) and bool(own & set(names)) and not ours & set(names)


def kept_fields(path: Path, names: Sequence[str]) -> list[str]:
    """Blanks the names that are not used, and refuses a file that lacks one that is needed."""
    for needed in (("submit", "eligible"), GPUS, ("elapsed", "elapsedraw", "end")):
        if set(needed).isdisjoint(names):
            raise InputError(
                f"{path}: cannot be replayed without the field {needed[0]}; run {COMMAND}"
            )
    return [
        name if name in _KEPT and name not in names[:at] else "" for at, name in enumerate(names)
    ]
