"""A real Slurm with pretend GPUs, whose daemons listen on loopback only.

It needs root, and Debian's slurmctld, slurmd and slurm-client; `sacct` also needs slurmdbd and
mariadb-server. `record_slurm.py` records how it schedules.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path


def _is_local():
    """Slurm listens on the address of this machine's name."""
    with contextlib.suppress(OSError):
        return socket.gethostbyname(socket.gethostname()).startswith("127.")
    return False


IS_AVAILABLE = os.geteuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "sbatch")))
IS_AVAILABLE = IS_AVAILABLE and _is_local()
HAS_ACCOUNTING = all(map(shutil.which, ("slurmdbd", "mariadbd")))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = (
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        )
        return [listener.getsockname()[1] for listener in listeners]


def _write_settings(home, nodes, lines):
    host, (controller, *ports) = socket.gethostname().split(".")[0], free_ports(len(nodes) + 1)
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
        "SlurmctldLogFile": home / "slurmctld.log",
        "SlurmdPidFile": home / "%n.pid",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "JobCompType": "jobcomp/filetxt",
        "JobCompLoc": home / "completed.txt",
        "GresTypes": "gpu",
    }
    own, devices = [f"{key}={value}" for key, value in settings.items()], []
    for (name, gpus), port in zip(nodes.items(), ports, strict=True):
        (home / name).mkdir()
        own.append(f"{node_line(name, gpus)} NodeHostname={host} NodeAddr=127.0.0.1 Port={port}")
        devices.append(f"NodeName={name} Name=gpu File={home}/gpu[0-{gpus - 1}]\n")
    (home / "slurm.conf").write_text("\n".join([*own, *lines]) + "\n")
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (home / "gres.conf").write_text("".join(devices))
    for number in range(max(nodes.values())):  # Slurm wants a device for each GPU: /dev/null
        os.mknod(home / f"gpu{number}", 0o20600, os.makedev(1, 3))


def node_line(names, gpus):
    return f"NodeName={names} CPUs={gpus} RealMemory=8000 Gres=gpu:{gpus}"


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
    start("mariadbd", *options, "--bind-address=127.0.0.1", "--innodb-flush-log-at-trx-commit=0")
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
def running_slurm(nodes, lines, accounts=None):
    """Runs Slurm on `nodes`, which maps names to GPUs, with `lines` added to its `slurm.conf`.

    If `accounts` is given, Slurm keeps accounts, and `sacctmgr` first runs each command in it.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        slurm = Slurm(Path(folder))
        slurm.home.chmod(0o755)  # a job reads its script as its own user

        def start(*command):
            daemon = subprocess.Popen(command, env=slurm.environment, stderr=subprocess.DEVNULL)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        if accounts is not None:
            lines = [*lines, *(f"{k}={v}" for k, v in _start_accounting(slurm, start).items())]
        _write_settings(slurm.home, nodes, lines)
        for command in [] if accounts is None else ["add cluster pretend", *accounts]:
            slurm.run("sacctmgr", "-i", *command.split())
        start("slurmctld", "-D")
        for name in nodes:
            start("slurmd", "-D", "-N", name)
        slurm.wait_for(lambda: set(slurm.run("sinfo", "-Nho", "%t").split()) == {"idle"}, 60)
        yield slurm
