"""The syntax that Slurm's files share: host ranges, Key=Value statements, times and GRES."""

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...cluster.spec import MAX_GPUS_PER_NODE, MAX_NODES
from ...errors import InputError
from ..text import lines_of, read_text
from .description import MAX_BYTES

MAX_MENTIONS = 16 * MAX_NODES  # of nodes and switches, in a whole file
_MAX_INCLUDED = 64

Statement = tuple[str, list[str]]  # the file and line, and the words


def expand_hosts(hosts: str, where: str) -> list[str]:
    """Expands `n[01-02,5],m` to n01, n02, n5 and m. It checks the count before making any name."""
    if not re.fullmatch(r"(?:[^\[\]]|\[[0-9]{1,18}(?:[,-][0-9]{1,18})*\])*", hosts):
        raise InputError(f"{where}: cannot read the host list {hosts[:80]!r}")
    names: list[str] = []
    for host in re.findall(r"(?:[^\[,]|\[[^\]]*\])+", hosts):
        parts = re.split(r"\[([^\]]*)\]", host.strip())
        ranges = [[_range(item, where) for item in part.split(",")] for part in parts[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in each) for each in ranges)
        if len(names) + count > MAX_NODES:
            raise InputError(
                f"{where}: {hosts[:80]!r} names more than the limit of {MAX_NODES:,} nodes"
            )
        choices = [[f"{n:0{width}}" for numbers, width in each for n in numbers] for each in ranges]
        for numbers in itertools.product(*choices):
            names.append("".join(a + b for a, b in zip(parts[::2], (*numbers, ""), strict=True)))
    return [name for name in names if name]


def _range(item: str, where: str) -> tuple[range, int]:
    ends = item.split("-")
    if len(ends) > 2 or int(ends[0]) > int(ends[-1]):
        raise InputError(
            f"{where}: the host range {item!r} must run upwards, from one number to another"
        )
    return range(int(ends[0]), int(ends[-1]) + 1), len(ends[0])


def statements(path: Path, text: str) -> Iterator[Statement]:
    """Yields the file and line of each statement in one of Slurm's `.conf` files, and its words.

    Comments are dropped, continued lines are joined, and `Include` is followed.
    """
    return _statements(path, text, {path.resolve()}, [])


def _statements(path: Path, text: str, seen: set[Path], clusters: list[str]) -> Iterator[Statement]:
    """`seen` gathers the files so far, and `clusters` the values of ClusterName."""
    pending, start = "", 1
    for number, line in enumerate(lines_of(text + "\n\n"), 1):
        start = start if pending else number
        pending += line.partition("#")[0].rstrip()
        if pending.endswith("\\"):
            pending = pending[:-1]
            continue
        tight = re.sub(r" ?([=,]) ?", r"\1", " ".join(pending.split()))
        words, where = re.findall(r'(?:"[^"]*"|\S)+', tight), f"{path}, line {start}"
        pending = ""
        if len(words) == 2 and words[0].lower() == "include":
            names = _spellings(words[1].strip('"'), clusters, where)
            included = _included(path, names, where, seen)
            if included.stat().st_size > 2:  # sites keep empty files, which `read_text` refuses
                yield from _statements(included, read_text(included, MAX_BYTES), seen, clusters)
        elif words:
            clusters += re.findall(r'(?i)(?:^| )clustername="?([^" ]+)', tight)
            yield where, words


def _spellings(name: str, clusters: Sequence[str], where: str) -> list[Path]:
    """Puts the cluster's name for `%c`: as it is written, and in lower case as Slurm keeps it."""
    if "%c" not in name:
        return [Path(name)]
    if not clusters:
        raise InputError(
            f"{where}: %c stands for the ClusterName, which no line above gives; write the name"
        )
    return [Path(name.replace("%c", cluster)) for cluster in (clusters[-1], clusters[-1].lower())]


def _included(path: Path, names: Sequence[Path], where: str, seen: set[Path]) -> Path:
    """Finds an included file. One that was copied from a cluster lies beside the copy."""
    name = names[0]
    beside, named = [path.parent / n.name for n in names], [path.parent / n for n in names]
    places = beside + named if name.is_absolute() else named + beside
    found = next(filter(os.path.isfile, places), None)
    if found is None:
        raise InputError(
            f"{where}: cannot find the included {name.name[:80]!r}; copy it beside {path.name}, or "
            "delete the line if it names no nodes"
        )
    if found.resolve() in seen or len(seen) > _MAX_INCLUDED:
        raise InputError(f"{where}: includes a file twice, or more than {_MAX_INCLUDED} files")
    seen.add(found.resolve())
    return found


def pairs_of(words: Iterable[str], where: str) -> dict[str, str]:
    """Reads words of the form Key=Value, with the keys in lower case."""
    split = [word.partition("=") for word in words]
    is_glued = any("=" in value for key, _, value in split if key.lower().endswith("name"))
    if is_glued or not all(sign for _, sign, _ in split):
        raise InputError(f"{where}: expected only Key=Value, with no spaces inside a value")
    return {key.lower(): value.strip('"') for key, _, value in split}


def seconds_in(text: str) -> float | None:
    """Reads Slurm's minutes, minutes:seconds, hours:minutes:seconds or days-hours[:minutes...]."""
    if not re.fullmatch(r"([0-9]{1,6}-)?[0-9]{1,9}(:[0-9]{1,9}){0,2}", text):
        return None
    days, _, clock = text.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86_400.0 * int(days or 0) + sum(p * unit for p, unit in zip(parts, units, strict=False))


def gres_items(gres: str) -> list[list[str]]:
    """Splits `gpu:a100:8(S:0,1),shard:64` into each resource's name, type and count."""
    items = re.sub(r"\([^()]*(?:\)|$)", "", gres).lower().split(",")
    return [item.strip().replace(":no_consume", "").split(":") for item in items]


class NodeGpus(Counter[str]):
    """A node's GPUs by type, which is '' if not given."""

    shares: Counter[str]  # its counts of `shard` and `mps`, which are not GPUs


def gpus_in_gres(gres: str, where: str) -> NodeGpus:
    gpus = NodeGpus()
    gpus.shares = Counter()
    for name, *parts in gres_items(gres):
        if not re.fullmatch("[a-z0-9_./-]*", name):
            raise InputError(f"{where}: expected GRES such as gpu:a100:8, not {gres[:80]!r}")
        if name in ("shard", "mps") and parts and re.fullmatch("[0-9]{1,9}", parts[-1]):
            gpus.shares[name] += int(parts[-1])
        if name != "gpu":
            continue
        count = int(parts.pop()) if parts and re.fullmatch("[0-9]{1,9}", parts[-1]) else 1
        if len(parts) > 1 or not all(re.fullmatch(r"\w[\w.+-]*", part) for part in parts):
            raise InputError(f"{where}: expected GPUs such as gpu:a100:8, not {gres[:80]!r}")
        if count:
            gpus["".join(parts)] += count
    if gpus.total() > MAX_GPUS_PER_NODE:
        raise InputError(f"{where}: past the limit of {MAX_GPUS_PER_NODE:,} GPUs a node")
    return gpus
