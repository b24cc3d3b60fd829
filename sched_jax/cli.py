"""The `sched-jax` command."""

import functools
import gc
import hashlib
import importlib
import os
import re
import secrets
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NoReturn
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from . import interrupts
from .errors import InputError, PolicyError, TrainingError, check_choice, printable

COMMANDS = {
    "compare": "run several policies on the same replicas",
    "simulate": "run one policy: the unit of a sweep",
    "inspect": "describe a trace and a cluster, without simulating",
    "report": "join the runs of a sweep into one report",
    "check": "run the policy contract on your own scheduler",
    "train": "train or adapt a learned policy, or tune another's knobs",
    "leaderboard": "rank every policy on a scenario, as Markdown",
    "figures": "draw the papers' figures, with their data",
    "bench": "measure speed and memory against baselines",
    "fit": "fit model profiles to measurements",
}
# Released commands take these values without Hydra's quotes, whatever characters they hold.
_TEXT_KEYS = ("trace", "out", "runs", "data", "controls", "peer", "steps", "name")
_TEXT_ENDINGS = (
    ".checkpoint",
    ".profiles",
    ".placer",
    "._target_",
    ".throughputs",
    ".coordinator",
    ".trace",
    ".encoding",
)
_TEXT_LISTS = ("cluster.file", "read.fields", "read.vc", "read.state", "policies")
_NOT_SETTINGS = ("hydra", "hosts", "overwrite=")
_DEFAULT_FOLDER = "SCHED_JAX_DEFAULT_FOLDER"  # conf/run.yaml reads it
_GPU_MEMORY_VARIABLES = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)


def script() -> None:
    """Runs `main` in a process of its own, which one Ctrl-C ends."""
    interrupts.watch()
    # Start-up makes a great many objects that live to the end. Searching them for cycles, again and
    # again and once more at the exit, would take a fifth of a short command's time.
    gc.set_threshold(200_000)
    try:
        main()
    finally:
        gc.freeze()


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: sched-jax COMMAND [-m] [key=value ...]\n")
        print("\n".join(f"  {name:<12} {purpose}" for name, purpose in COMMANDS.items()))
        print("\nsched-jax COMMAND --help lists the keys.")
        return
    # Hydra then raises its errors, where it would print them with advice to ask for a traceback.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    # Recording the Python stack of every operation takes a tenth of tracing and compiling.
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    command = arguments[0]
    with _errors_as_messages(command):
        check_choice("command", command, COMMANDS)
        shown, arguments = _job_shown(arguments[1:])
        arguments, run = _for_hydra(command, arguments), _commands(command).run
        if shown:
            run = functools.partial(
                _commands("show_config").run, command=command, package=shown.package
            )
        sys.argv = [f"sched-jax {command}", *arguments]
        OmegaConf.register_new_resolver("keys", _commands("config").section_help, replace=True)
        parent = os.getpid()

        def task(config: DictConfig) -> object:
            # A launcher calls this in each of its workers, before JAX has opened a device there.
            if os.getpid() != parent:
                interrupts.watch(quiet=True)
            if command in ("figures", "bench") or HydraConfig.get().mode == RunMode.MULTIRUN:
                _share_gpu_memory()
            # Caught here too, before Hydra adds its own report or goes on with a sweep.
            with _errors_as_messages(command), _commands("common").claims:
                return run(config)

        # Hydra 1.3 has a help text that is no string, which argparse refuses from Python 3.14 on.
        lenient = mock.patch.object(ArgumentParser, "_check_help", create=True)
        with _commands("common").shared_traces, lenient:
            hydra.main("pkg://sched_jax.conf", config_name=command, version_base="1.3")(task)()


def _commands(module: str) -> ModuleType:
    """Imports a module of the commands only when it is needed, since that imports JAX."""
    return importlib.import_module(f"sched_jax.experiments.commands.{module}")


def _job_shown(arguments: list[str]) -> tuple[Namespace | None, list[str]]:
    """Takes `--cfg job` and its flags out of the arguments, and makes them those of one run."""
    parser = ArgumentParser("sched-jax", add_help=False, allow_abbrev=False)
    parser.add_argument("--cfg", "-c")
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", "--multirun", "-m", action="store_true")
    # These would be taken for `-c` with a value.
    long = {"-cd": "--config-dir", "-cn": "--config-name", "-cp": "--config-path"}
    flags, rest = parser.parse_known_args([long.get(word, word) for word in arguments])
    return (flags, [*rest, "hydra.mode=RUN"]) if flags.cfg == "job" else (None, arguments)


def _share_gpu_memory() -> None:
    """Makes JAX take GPU memory as needed, and not 75% at once, unless the user has chosen."""
    if os.environ.keys().isdisjoint(_GPU_MEMORY_VARIABLES):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@contextmanager
def _errors_as_messages(command: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        _fail(_explain(error, command))
    except (InputError, PolicyError, TrainingError, OSError, YAMLError) as error:
        _fail(" ".join(str(error).split("\n")))
    except Exception as error:
        targets = _commands("targets")
        if not targets.is_from_user(error):
            raise
        _fail(targets.explained(error))
    except KeyboardInterrupt:
        interrupts.announce()
        sys.exit(interrupts.STATUS)


def _fail(message: str) -> NoReturn:
    print(f"sched-jax: error: {printable(message)}", file=sys.stderr)
    sys.exit(1)


def _for_hydra(command: str, arguments: list[str]) -> list[str]:
    """Puts the flags first, as Hydra needs, and spares the user its `+` and its quoting."""
    keys = [argument.partition("=")[0] for argument in arguments]
    is_sweep = not {"-m", "--multirun", "sweep"}.isdisjoint(keys)
    flags, overrides = [], []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or key.startswith("-"):
            flags.append(argument)
            continue
        value = _as_text(key, value, is_sweep and key != "out")
        overrides.append(f"{_for_hydra_key(key, value)}={value}")
    os.environ[_DEFAULT_FOLDER] = _default_folder(command, overrides, is_sweep)
    return flags + overrides


def _default_folder(command: str, overrides: list[str], is_sweep: bool) -> str:
    """Names a new folder, except that the same sweep must find what it has finished."""
    if is_sweep and command in ("compare", "simulate"):
        own = sorted(o for o in overrides if not o.lstrip("+").startswith(_NOT_SETTINGS))
        digest = hashlib.sha256(repr([command, own]).encode(errors="replace")).hexdigest()
        return f"sweep-{digest[:8]}"
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(4)}"


def _for_hydra_key(key: str, value: object) -> str:
    """Makes Hydra's `+` optional in a section, whose keys the library checks, and for its file."""
    # These groups are in no defaults list of ours, so that a user's file may add them to its own.
    if key in ("cluster", "workload", "estimator"):
        return key if value == "null" or str(value).startswith("{") else f"+{key}"
    section, dot, _ = key.lstrip("+").partition(".")
    is_in_section = dot and section.isidentifier() and section != "hydra" and "@" not in key
    return f"++{key.lstrip('+')}" if is_in_section else key


class SweepKeys(Callback):
    """Treats the keys in a sweep's YAML file like those on the command line."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if params := config.hydra.sweeper.get("params"):
            config.hydra.sweeper.params = {_for_hydra_key(k, v): v for k, v in params.items()}


def _as_text(key: str, value: str, may_sweep: bool) -> str:
    """Quotes paths and names, which may hold anything or look like numbers."""
    if value == "null" or value.startswith(("'", '"')):
        return value
    is_whole, is_list = os.path.exists(value), value.startswith("[")
    if key in _TEXT_LISTS and is_list and not is_whole:
        if not value.endswith("]") or value == "[]" or set(value[1:-1]) & set("[]'\""):
            return value
        return f"[{','.join(_quoted(key, item.strip()) for item in value[1:-1].split(','))}]"
    is_number = not value.strip("0123456789.,e")
    is_date = key in ("read.start", "read.end") and not (is_number or value.endswith(")"))
    is_text = key in (*_TEXT_KEYS, *_TEXT_LISTS[:-1]) or key.endswith(_TEXT_ENDINGS)
    if not (is_text or is_date or key.startswith("read.columns.")) or value.startswith("choice("):
        return value
    is_swept = may_sweep and not is_whole and key != "read.fields"
    return ",".join(_quoted(key, item) for item in (value.split(",") if is_swept else [value]))


def _quoted(key: str, text: str) -> str:
    # The names of policies and placers stay bare, as they do in the names of a sweep's folders.
    is_name = (key == "policies" or key.endswith(".placer")) and text.isidentifier()
    return text if is_name else QuotedString(text, Quote.single).with_quotes()


def _explain(error: Exception, command: str) -> str:
    text = str(error)
    if missing := re.search(r"Could not find '(\w+)/(.+)'\n\nAvailable options in", text):
        options = re.findall(r"^\t(\S+)$", text.split("Config search path")[0], re.MULTILINE)
        try:
            check_choice(missing[1], missing[2], options)
        except InputError as unknown:
            return str(unknown)
    if key := re.match(r"Could not override '([^']+)'", text):
        return f"unknown key {key[1]!r}; sched-jax {command} --help lists the keys"
    if key := re.match(r"Could not append .* at '(cluster|workload|estimator)'", text):
        return f"{key[1]} takes keys, as {key[1]}.KEY=VALUE, or a file's name from a --config-dir"
    if override := getattr(error, "override", None):
        return f"cannot read {override.lstrip('+')!r}: write key=value, or key=[a,b] for a list"
    lines = text.split("\nSee https")[0].split("Config search path")[0].splitlines()
    return " ".join(line.strip() for line in lines if line.strip()) or str(error.__cause__)
