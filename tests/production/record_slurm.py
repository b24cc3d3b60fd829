"""Records how a real Slurm schedules random jobs at a pretend site, in about 15 minutes.

    python record_slurm.py SITE SEED FOLDER [SCALE]

The site has SCALE times its nodes and jobs. The folder gets what an operator has: `slurm.conf`,
and the output of `sacct` and `sacctmgr`.
"""

import random
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

from real_slurm import node_line, running_slurm

# Slurm wants users that the machine knows. The recording calls them by the names on the left.
USERS = {"ana": "daemon", "bob": "bin", "cyd": "sys", "dee": "games", "eli": "man", "fay": "lp"}
USERS |= {"gus": "mail", "hal": "news"}
JOBS, SECONDS = 100, 480  # so many jobs come in about so many seconds
COMMANDS = {
    "jobs.txt": "sacct -aXDP -S now-1days --format=JobID,User,Account,Partition,QOS,State,Submit,"
    "Eligible,Start,Elapsed,Timelimit,ReqTRES,AllocTRES",
    "shares.txt": "sacctmgr -P show assoc format=Account,User,ParentName,Share",
    "qos.txt": "sacctmgr -P show qos format=Name,Priority,Preempt,PreemptMode",
}


class Site(NamedTuple):
    nodes: dict  # for each letter, the number of nodes and the GPUs of each
    partitions: dict  # the letters of each one's nodes, its share of the jobs, and its settings
    accounts: dict  # the parent of each, its shares, and the shares of its users
    qos: dict  # the share of the jobs in each, and its settings
    settings: str


FLAT = {
    "physics": ("root", 60, {"ana": 1, "bob": 1, "cyd": 1}),
    "biology": ("root", 30, {"dee": 3, "eli": 1}),
    "arts": ("root", 10, {"fay": 1, "gus": 1}),
}
NESTED = {
    "science": ("root", 3, {}),
    "physics": ("science", 1, {"ana": 1, "bob": 2}),
    "biology": ("science", 4, {"cyd": 1, "dee": 1}),
    "law": ("root", 2, {"eli": 1, "fay": 1, "ana": 1}),
    "arts": ("root", 1, {"gus": 1, "hal": 5}),
}
RANKED = {"normal": (6, "Priority=10"), "low": (2, "Priority=0"), "high": (2, "Priority=40")}
PREEMPTING = RANKED | {"high": (1.5, "Priority=40 Preempt=low")}
COMMON = """SelectType=select/cons_tres SelectTypeParameters=CR_Core PriorityCalcPeriod=1
PriorityType=priority/multifactor AccountingStorageEnforce=associations,qos"""
SITES = {
    "alder": Site(
        {"a": (6, 4), "b": (3, 8)},
        {"batch": ("ab", 7, ""), "big": ("b", 2, ""), "urgent": ("a", 1, "PriorityTier=10")},
        FLAT,
        RANKED,
        "PriorityWeightFairshare=10000 PriorityWeightQOS=4000 PriorityWeightAge=2000 "
        "PriorityMaxAge=10",
    ),
    "birch": Site(
        {"a": (4, 2), "b": (6, 4), "c": (2, 8)},
        {
            "small": ("ab", 4, "PriorityJobFactor=4"),
            "large": ("bc", 5, "PriorityJobFactor=1"),
            "owner": ("c", 1, "PriorityTier=5"),
        },
        NESTED,
        PREEMPTING,
        "PriorityFlags=NO_FAIR_TREE PriorityWeightFairshare=10000 PriorityWeightQOS=5000 "
        "PriorityWeightPartition=1000 PriorityWeightAge=3000 PriorityMaxAge=10 "
        "PriorityDecayHalfLife=5 PreemptType=preempt/qos PreemptMode=REQUEUE "
        "SchedulerParameters=bf_interval=10,bf_resolution=10",
    ),
    "cedar": Site(
        {"a": (7, 4), "b": (3, 8)},
        {
            "whole": ("a", 3, "OverSubscribe=EXCLUSIVE"),
            "shared": ("b", 4, "DefaultTime=3"),
            "all": ("ab", 2, "PriorityTier=2"),
        },
        NESTED,
        PREEMPTING,
        "PriorityWeightFairshare=5000 PriorityWeightQOS=5000 PriorityWeightJobSize=2000 "
        "PriorityWeightAge=1000 PriorityMaxAge=20 PreemptType=preempt/qos PreemptMode=CANCEL "
        "SchedulerParameters=bf_interval=5,bf_max_job_user=3,batch_sched_delay=0",
    ),
    "dogwood": Site(
        {"a": (4, 8), "b": (5, 4)},
        {"main": ("ab", 6, ""), "short": ("b", 2, "PriorityTier=3"), "fat": ("a", 2, "")},
        NESTED,
        RANKED,
        "PriorityWeightFairshare=20000 PriorityWeightQOS=5000 PriorityWeightAge=5000 "
        "PriorityWeightJobSize=1000 PriorityMaxAge=15 PriorityDecayHalfLife=10",
    ),
    "elm": Site(
        {"a": (3, 2), "b": (5, 4), "c": (3, 8)},
        {
            "gpu": ("abc", 6, "PriorityJobFactor=1"),
            "lab": ("c", 2, "PriorityJobFactor=10"),
            "debug": ("ab", 2, "PriorityTier=4"),
        },
        FLAT,
        PREEMPTING,
        "PriorityWeightFairshare=8000 PriorityWeightQOS=8000 PriorityWeightPartition=2000 "
        "PriorityWeightAge=4000 PriorityMaxAge=10 PreemptType=preempt/qos PreemptMode=REQUEUE "
        "SchedulerParameters=bf_interval=15,bf_resolution=30",
    ),
    "fir": Site(
        {"a": (6, 4), "b": (4, 8)},
        {
            "nodes": ("a", 3, "OverSubscribe=EXCLUSIVE DefaultTime=4"),
            "gpus": ("b", 5, ""),
            "wide": ("ab", 1, "PriorityTier=2"),
        },
        FLAT,
        RANKED,
        "PriorityFlags=NO_FAIR_TREE PriorityWeightFairshare=10000 PriorityWeightQOS=2000 "
        "PriorityWeightAge=2000 PriorityMaxAge=10 "
        "SchedulerParameters=bf_interval=10,bf_max_job_test=20",
    ),
}


def account_commands(site):
    yield from (f"add qos {name}" for name in site.qos if name != "normal")
    for name, (_, settings) in site.qos.items():
        yield f"modify qos {name} set {settings}"
    for name, (parent, shares, users) in site.accounts.items():
        yield f"add account {name} parent={parent} fairshare={shares} qos={','.join(site.qos)}"
        for user, own in users.items():
            yield f"add user {USERS[user]} account={name} fairshare={own}"


def nodes_of(site, letters):
    return {
        f"{letter}{n + 1}": site.nodes[letter][1]
        for letter in letters
        for n in range(site.nodes[letter][0])
    }


def configuration(site):
    lines = f"{COMMON} {site.settings}".split()
    for number, (name, (letters, _, settings)) in enumerate(site.partitions.items()):
        hosts = ",".join(f"{letter}[1-{site.nodes[letter][0]}]" for letter in letters)
        default = "" if number else "Default=YES"
        lines.append(f"PartitionName={name} Nodes={hosts} MaxTime=30 {settings} {default}".strip())
    return lines


def random_jobs(site, seed, count):
    """Yields each job's submit time and its options to `sbatch`."""
    draw, submit = random.Random(seed), 0
    members = [(name, user) for name, (*_, users) in site.accounts.items() for user in users]
    activity = [draw.choice([1, 2, 3]) for _ in members]
    for _ in range(count):
        (account, user), *_ = draw.choices(members, activity)
        (partition,) = draw.choices(list(site.partitions), [p[1] for p in site.partitions.values()])
        (qos,) = draw.choices(list(site.qos), [share for share, _ in site.qos.values()])
        letters, _, settings = site.partitions[partition]
        sizes = list(nodes_of(site, letters).values())
        each = draw.choice([n for n in (1, 2, 2, 4, 4, 4, 8) if n <= max(sizes)])
        nodes = min(draw.choice([1, 1, 1, 1, 2, 2, 3, 4]), sum(size >= each for size in sizes))
        seconds = draw.choice([15, 25, 35, 50, 70, 100])
        options = [f"--uid={USERS[user]}", f"-A{account}", f"-p{partition}", f"-q{qos}"]
        options += [f"-N{nodes}", f"--gpus-per-node={each}", f"--ntasks-per-node={each}"]
        if "DefaultTime" not in settings or draw.random() < 0.7:
            options.append(f"-t{seconds // 60 + draw.choice([1, 1, 2, 4])}")
        if draw.random() < 0.1:
            options.append("--exclusive")
        yield submit, [*options, f"--wrap=sleep {seconds}"]
        submit += round(draw.expovariate(count / SECONDS))


def record(site, seed, folder, scale):
    site = site._replace(nodes={key: (scale * n, gpus) for key, (n, gpus) in site.nodes.items()})
    lines = configuration(site)
    with running_slurm(nodes_of(site, site.nodes), lines, list(account_commands(site))) as slurm:
        slurm.environment |= {"SBATCH_OUTPUT": "/dev/null"}
        began = int(time.time()) + 1
        for submit, options in random_jobs(site, seed, scale * JOBS):
            time.sleep(max(began + submit + 0.1 - time.time(), 0))
            slurm.run("sbatch", *options, cwd="/")
        slurm.wait_for(lambda: time.sleep(10) or not slurm.run("squeue", "-h"), 1800)
        time.sleep(10)  # for the last job to reach the database
        files = {name: slurm.run(*command.split()) for name, command in COMMANDS.items()}
    nodes = [node_line(f"{letter}[1-{n}]", gpus) for letter, (n, gpus) in site.nodes.items()]
    files["slurm.conf"] = "\n".join(["GresTypes=gpu", *nodes, *lines]) + "\n"
    pretend = {real: name for name, real in USERS.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(re.sub(r"\w+", lambda w: pretend.get(w[0], w[0]), text))


if __name__ == "__main__":
    record(SITES[sys.argv[1]], int(sys.argv[2]), Path(sys.argv[3]), int((sys.argv[4:] or [1])[0]))
