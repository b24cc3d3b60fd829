"""Writes the files of a made-up site with 500 nodes, and a month's log of 100,000 jobs on it.

    python month_log.py FOLDER [DAYS]

The log serves to time the manual's what-if. Its starts are random, and come from no scheduler.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

JOBS, DAYS, LOAD, ACCOUNTS, USERS = 100_000, 30, 0.85, 60, 600
SLURM_CONF = """\
GresTypes=gpu
SelectType=select/cons_tres
PriorityType=priority/multifactor
PriorityWeightFairshare=100000
PriorityWeightAge=10000
PriorityWeightQOS=20000
PriorityWeightJobSize=1000
PreemptType=preempt/qos
PreemptMode=REQUEUE
SchedulerParameters=bf_window=2880,bf_resolution=300,bf_max_job_user=50
NodeName=c[001-200] CPUs=128 RealMemory=512000
NodeName=v[001-060] CPUs=40 RealMemory=384000 Gres=gpu:v100:4
NodeName=a[001-140] CPUs=64 RealMemory=512000 Gres=gpu:a100:4
NodeName=h[001-100] CPUs=112 RealMemory=2048000 Gres=gpu:h100:8
PartitionName=DEFAULT MaxTime=2-0
PartitionName=cpu Nodes=c[001-180] Default=YES
PartitionName=bigmem Nodes=c[181-200]
PartitionName=v100 Nodes=v[001-060]
PartitionName=a100 Nodes=a[001-140]
PartitionName=h100 Nodes=h[001-100]
PartitionName=debug Nodes=v[001-060],a[001-140] MaxTime=60 PriorityTier=10
"""
QOS = "Name|Priority|Preempt|PreemptMode\nnormal|10||cluster\nlow|0||cluster\nhigh|50|low|cluster\n"
# Each partition's share of the jobs, the GPUs of one node, and the GPUs that its jobs fill.
PARTITIONS = {"cpu": (0.27, 0, 0), "bigmem": (0.03, 0, 0), "debug": (0.07, 4, 0)}
PARTITIONS |= {"v100": (0.13, 4, 240), "a100": (0.28, 4, 560), "h100": (0.22, 8, 800)}


def submissions(draw, days):
    """Gives each job's second, and its batch: a user submits like jobs together, mostly by day."""
    count = JOBS * days // DAYS
    batch = np.repeat(np.arange(count), np.minimum(draw.zipf(2.3, count), 200))[:count]
    times = draw.uniform(0, days * 86_400, 4 * count)
    times = times[draw.random(len(times)) < (1 - 0.5 * np.cos(times / 86_400 * 2 * np.pi)) / 1.5]
    return np.sort(times[: batch[-1] + 1]).astype(int)[batch], batch


def log(days):
    draw = np.random.default_rng(0)
    submit, batch = submissions(draw, days)

    def chosen(values, weights):
        return draw.choice(values, batch[-1] + 1, p=np.divide(weights, sum(weights)))[batch]

    partition = chosen(list(PARTITIONS), [own[0] for own in PARTITIONS.values()])
    user = chosen(USERS, 1 / np.arange(5, USERS + 5))
    size = pd.Series(partition).map({name: own[1] for name, own in PARTITIONS.items()}).to_numpy()
    gpus = chosen([1, 2, 4, 8, 16, 32, 64], [58, 12, 15, 9, 3.5, 1.7, 0.8]) * (size > 0)
    gpus = np.where(partition == "debug", np.minimum(gpus, 4), gpus)
    seconds = draw.lognormal(8, 1.5, batch[-1] + 1)[batch] * draw.lognormal(0, 0.3, len(batch))
    longest = np.where(partition == "debug", 3600, 2 * 86_400)
    for name, (_, _, total) in PARTITIONS.items():
        for _ in range(20 * bool(total)):
            used = (np.minimum(seconds, longest) * gpus)[partition == name].sum()
            seconds[partition == name] *= LOAD * total * days * 86_400 / used
    seconds = np.clip(seconds, 5, longest).astype(int)
    limits = 3600 * np.array([1, 2, 4, 8, 12, 24, 48])
    limit = limits[
        np.searchsorted(limits, np.minimum(seconds * chosen([1, 2, 6], [1, 2, 1]), longest))
    ]
    nodes = np.maximum(-(-gpus // np.maximum(size, 1)), 1)

    def dates(times):
        return np.datetime_as_string(np.datetime64("2025-03-01T00:00:00") + times)

    def clocks(times):
        return [f"{t // 86_400}-{t // 3600 % 24:02}:{t // 60 % 60:02}:{t % 60:02}" for t in times]

    tres = [
        f"cpu={8 * max(g, 1)}," + f"gres/gpu={g}," * bool(g) + f"mem=64G,node={n}"
        for g, n in zip(gpus, nodes, strict=True)
    ]
    columns = {
        "JobID": 1_000_000 + np.arange(len(batch)),
        "JobName": [f"run{n % 7}" for n in batch],
        "User": [f"user{n}" for n in user],
        "Account": [f"lab{n % ACCOUNTS}" for n in user],
        "Partition": partition,
        "QOS": chosen(["normal", "low", "high"], [80, 15, 5]),
        "State": "COMPLETED",
        "Submit": dates(submit),
        "Eligible": dates(submit),
        "Start": dates(submit + draw.exponential(1800, len(batch)).astype(int)),
        "Elapsed": clocks(seconds),
        "Timelimit": clocks(limit),
        "AllocTRES": tres,
        "ReqTRES": tres,
        "Constraints": "",
    }
    return pd.DataFrame(columns).to_csv(sep="|", index=False)


def shares():
    lines = ["Account|User|RawShares", "root||"]
    for lab in range(ACCOUNTS):
        lines.append(f" lab{lab}||{1 + lab % 5}")
        lines += [f"  lab{lab}|user{user}|1" for user in range(lab, USERS, ACCOUNTS)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    folder, days = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else DAYS
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "jobs.txt": log(days),
        "slurm.conf": SLURM_CONF,
        "shares.txt": shares(),
        "qos.txt": QOS,
    }
    for name, text in files.items():
        (folder / name).write_text(text)
