"""A real Slurm with pretend GPUs, whose daemons listen on loopback only.

It needs root, and Debian's slurmctld, slurmd and slurm-client; `sacct` also needs slurmdbd and
mariadb-server. Run as a script, it records how Slurm schedules some random jobs, in 15 minutes:

    python real_slurm.py SEED whole|part fifo|multifactor OUT.csv
"""

import contextlib
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path


def _is_local():
    """Slurm listens on the address of this machine's name."""
    with contextlib.suppress(OSError):
        return socket.gethostbyname(socket.gethostname()).startswith("127.")
    return False


IS_AVAILABLE = os.geteuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "sbatch")))
IS_AVAILABLE = IS_AVAILABLE and _is_local()
HAS_ACCOUNTING = all(map(shutil.which, ("slurmdbd", "mariadbd")))
GPUS_PER_NODE = 4
# Ages count in full after ten minutes, so that age and size both matter in a short recording.
MULTIFACTOR = {
    "PriorityType": "priority/multifactor",
    "PriorityWeightAge": 1000,
    "PriorityWeightJobSize": 1000,
    "PriorityMaxAge": "0:10:00",
    "PriorityCalcPeriod": 1,
}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = (
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        )
        return [listener.getsockname()[1] for listener in listeners]


def _write_settings(home, names, more):
    host, (controller, *ports) = socket.gethostname().split(".")[0], free_ports(len(names) + 1)
    settings = {
        "ClusterName": "pretend",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": controller,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": "root",
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "StateSaveLocation": home,
        "SlurmdSpoolDir": home / "%n",
        "SlurmctldPidFile": home / "slurmctld.pid",
        "SlurmdPidFile": home / "%n.pid",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        "SchedulerParameters": "bf_interval=1,bf_resolution=1,sched_min_interval=0,"
        "batch_sched_delay=0",
        "JobCompType": "jobcomp/filetxt",
        "JobCompLoc": home / "completed.txt",
        "GresTypes": "gpu",
    } | more
    lines = [f"{key}={value}" for key, value in settings.items()]
    for name, port in zip(names, ports, strict=True):
        (home / name).mkdir()
        lines.append(
            f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} "
            f"CPUs={GPUS_PER_NODE} RealMemory=8000 Gres=gpu:{GPUS_PER_NODE}"
        )
    lines.append("PartitionName=gpu Nodes=ALL Default=YES MaxTime=INFINITE State=UP")
    (home / "slurm.conf").write_text("\n".join(lines) + "\n")
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-{GPUS_PER_NODE - 1}]\n")
    for number in range(GPUS_PER_NODE):  # Slurm wants a device for each GPU; these are /dev/null
        os.mknod(home / f"gpu{number}", 0o20600, os.makedev(1, 3))


class Slurm:
    def __init__(self, home):
        self.home, self.environment = home, os.environ | {"SLURM_CONF": str(home / "slurm.conf")}

    def run(self, *command, **options):
        options = {"env": self.environment, "text": True, "timeout": 300} | options
        return subprocess.check_output([str(word) for word in command], **options)

    def wait_for(self, holds, seconds):
        until = time.time() + seconds
        while not holds():
            assert time.time() < until, "Slurm took too long"
            time.sleep(0.5)

    def completed(self):
        """Gives the fields of each job that has ended, in order of submission."""
        lines = (self.home / "completed.txt").read_text().splitlines()
        records = [dict(word.partition("=")[::2] for word in line.split()) for line in lines]
        return sorted(records, key=lambda record: int(record["JobId"]))


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def _start_accounting(slurm, start):
    """Starts the database and slurmdbd, and gives the settings with which Slurm finds them."""
    database, accounts = free_ports(2)
    options = ["--no-defaults", "--user=root", f"--datadir={slurm.home / 'database'}"]
    slurm.run("mariadb-install-db", *options, "--skip-test-db", stderr=subprocess.DEVNULL)
    options += [f"--port={database}", f"--socket={slurm.home / 'socket'}", "--skip-grant-tables"]
    start("mariadbd", *options, "--bind-address=127.0.0.1")
    slurm.wait_for(lambda: _listens(database), 60)
    settings = {
        "AuthType": "auth/none",
        "CommunicationParameters": "NoInAddrAny",
        "DbdHost": "localhost",
        "DbdPort": accounts,
        "PidFile": slurm.home / "slurmdbd.pid",
        "SlurmUser": "root",
        "StorageType": "accounting_storage/mysql",
        "StorageHost": "127.0.0.1",
        "StoragePort": database,
        "StorageUser": "root",
    }
    (slurm.home / "slurmdbd.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    (slurm.home / "slurmdbd.conf").chmod(0o600)
    start("slurmdbd", "-D")
    slurm.wait_for(lambda: _listens(accounts), 60)
    return {
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "AccountingStorageHost": "127.0.0.1",
        "AccountingStoragePort": accounts,
        "AccountingStorageTRES": "gres/gpu",
    }


@contextlib.contextmanager
def running_slurm(names, *, accounting=False, **settings):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        slurm = Slurm(Path(folder))

        def start(*command):
            daemon = subprocess.Popen(command, env=slurm.environment, stderr=subprocess.DEVNULL)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        _write_settings(
            slurm.home, names, settings | (_start_accounting(slurm, start) if accounting else {})
        )
        start("slurmctld", "-D")
        for name in names:
            start("slurmd", "-D", "-N", name)
        slurm.wait_for(
            lambda: slurm.run("sinfo", "-Nho", "%t").split() == ["idle"] * len(names), 60
        )
        yield slurm


def record(seed, sizes, priority, out):
    draw, jobs, submit = random.Random(seed), [], 0
    whole = [4, 4, 4, 8, 8, 12, 16, 24]
    for _ in range(48):
        duration = draw.choice([15, 25, 35, 50, 70, 100])
        minutes = duration // 60 + draw.choice([1, 1, 2, 4])
        gpus = draw.choice(whole if sizes == "whole" else [1, 1, 2, 2, 3, *whole])
        jobs.append((submit, gpus, duration, minutes))
        submit += draw.choice([3, 6, 9, 20] if sizes == "whole" else [2, 4, 6, 12])
    Path(out).write_text(replay(jobs, MULTIFACTOR if priority == "multifactor" else {}))


def replay(jobs, settings):
    """Runs jobs of (submit time, GPUs, seconds, minutes of limit), and gives the log as CSV."""
    with running_slurm([f"n{n}" for n in range(1, 9)], **settings) as slurm:
        began = int(time.time()) + 2
        for submit, gpus, duration, minutes in jobs:
            time.sleep(max(began + submit + 0.1 - time.time(), 0))
            nodes, each = -(-gpus // GPUS_PER_NODE), min(gpus, GPUS_PER_NODE)
            shape = [f"--nodes={nodes}", f"--gpus-per-node={each}", f"--ntasks={gpus}"]
            slurm.run("sbatch", *shape, f"-t{minutes}", "-o/dev/null", f"--wrap=sleep {duration}")
        slurm.wait_for(lambda: time.sleep(5) or not slurm.run("squeue", "-h"), 1800)
        records = slurm.completed()
    lines = ["job_id,submit_time,num_gpus,duration,time_limit,start_time,end_time"]
    for number, (job, found) in enumerate(zip(jobs, records, strict=True)):
        assert found["JobState"] == "COMPLETED"
        times = (datetime.fromisoformat(found[key]).timestamp() for key in ("StartTime", "EndTime"))
        row = [number, *job[:3], 60 * job[3], *(int(at) - began for at in times)]
        lines.append(",".join(map(str, row)))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    record(int(sys.argv[1]), *sys.argv[2:])
