"""The records of `sacct` that share a job's id: copies, pieces, attempts and components."""

import pandas as pd

from ...workload.trace import ANY_PARTITION
from .records import NODE_TEXT, Records

_RUN_AGAIN = ("REQUEUED", "RESIZING", "PREEMPTED", "NODE_FAIL")
_SAME_RUN = ["job_id", "cluster", "submit_time"]  # Slurm gives a requeued job a new Submit
_SEAM = 60.0  # the most seconds between two dumps, as when one ends at 23:59


def _sharing_ids(jobs: pd.DataFrame) -> pd.DataFrame:
    return jobs[jobs["job_id"].duplicated(keep=False) & ~jobs["job_id"].str.endswith("+")]


def _marked(jobs: pd.DataFrame, some: pd.Series) -> pd.Series:
    return some.reindex(jobs.index, fill_value=False)


def skip_copies(records: Records) -> None:
    """Keeps the longest of the records of one start, as when dumps that overlap are joined."""
    some = _sharing_ids(records.jobs).sort_values("duration", kind="stable", na_position="first")
    earliest = some.groupby(_SAME_RUN)["start"].transform("min")
    some, key = some.assign(start=some["start"].fillna(earliest)), [*_SAME_RUN, "start"]
    is_copy = some.duplicated([*key, "state", "duration"], keep="last")
    is_outdated = some.duplicated(key, keep="last") & ~some["state"].isin(_RUN_AGAIN)
    records.skip(_marked(records.jobs, is_copy | is_outdated), "a job that is listed again")


def join_pieces(records: Records) -> None:
    """Makes one job of the pieces that `sacct -T` cuts at the edges of each dump."""
    key = [*_SAME_RUN, "num_gpus"]
    some = _sharing_ids(records.jobs).dropna(subset=["start", *key])
    some = some[some["duration"] > 0].sort_values([*key, "start"])
    some = some.assign(end=some["start"] + some["duration"])
    some["end_so_far"] = some.groupby(key)["end"].cummax()
    before = some.groupby(key)[["state", "end_so_far"]].shift()
    touches = some["start"] <= before["end_so_far"] + _SEAM
    # Dumps that were made after the job ended give all its pieces the last state.
    is_further = touches & (before["state"] == some["state"])
    is_further |= before["state"].notna() & ~before["state"].isin(["", *_RUN_AGAIN])
    if not is_further.any():
        return
    overlap = (before["end_so_far"] - some["start"]).clip(0, some["duration"]).where(is_further, 0)
    pieces = some.assign(duration=some["duration"] - overlap).groupby((~is_further).cumsum())
    jobs = records.jobs.copy()
    last = dict.fromkeys(("state", "has_end", "time_limit"), "last")
    for column, how in {"duration": "sum", **last}.items():
        jobs.loc[some.index, column] = pieces[column].transform(how)
    records.jobs = jobs
    records.skip(_marked(jobs, is_further), "a further piece of a job that sacct -T cut")


def name_attempts(records: Records) -> None:
    """Names the attempts of a requeued job, each of which is a job here: 7, 7#2 and so on."""
    ids = records.jobs["job_id"]
    is_cut, is_later = ids.str.endswith("+"), ids.duplicated()
    if is_later.any():
        attempt = ids[is_later].groupby(ids[is_later]).cumcount() + 2
        records.jobs = records.jobs.assign(
            job_id=ids.mask(is_later, ids + "#" + attempt.astype(str))
        )
    if is_cut.any():
        records.notes.append(
            f"{is_cut.sum():,} job ids are cut short, so each of their rows is a job, even if it "
            "repeats another or is part of a heterogeneous job. sacct -P cuts none."
        )
    if not (is_later & ~is_cut).any():
        records.notes.append(
            "No job has a second attempt. Unless sacct ran with -D, it left out the earlier "
            "attempts of requeued jobs."
        )


def join_components(records: Records) -> None:
    """Makes one job of the components of a heterogeneous job, such as 7+0 and 7+1."""
    is_component = records.jobs["job_id"].str.match(r"\d+\+\d+(#|$)")
    if not is_component.any():
        return
    jobs = records.jobs.copy()
    whole = jobs["job_id"][is_component].str.replace(r"\+\d+", "", regex=True)
    groups = jobs[is_component].groupby(whole)
    for key, how in {"num_gpus": "sum", "duration": "max", "submit_time": "max"}.items():
        jobs.loc[is_component, key] = groups[key].transform(how)
    jobs.loc[is_component, ["cpus", "memory_gb"]] = groups[["cpus", "memory_gb"]].transform(
        "sum", min_count=1
    )
    # The components may be in different partitions, and their nodes of different sizes.
    jobs.loc[is_component, "num_nodes"] = float("nan")
    for key in jobs.columns.intersection(NODE_TEXT):
        differs = _marked(jobs, groups[key].transform("nunique") > 1)
        jobs.loc[differs, key] = ANY_PARTITION if key == "partition" else ""
    jobs.loc[is_component, "job_id"] = whole
    records.jobs = jobs
    records.skip(_marked(jobs, whole.duplicated()), "a further component of a heterogeneous job")
