"""Several processes, joined by `jax.distributed`, that all run the same program.

Each works on its own devices, so they meet only to exchange results. All of them must make the
same calls of `gathered`, and of the functions built on it, in the same order.
"""

import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
import numpy as np

from ..errors import InputError, check_choice, check_count

Result = TypeVar("Result")

MAX_HOSTS = 4096
_KEYS = ("coordinator", "count", "rank")
_BYTES_AT_A_TIME = 2**26  # from all processes together
_ONE_INTERFACE = re.compile(r"localhost|[\d.]+|\[.*\]")  # not the name of a host


def join(hosts: object) -> None:
    """Joins the other hosts. `hosts` is `auto` (Slurm, Open MPI, TPU pods) or has all `_KEYS`."""
    if not hosts or jax.distributed.is_initialized():
        return
    if hosts == "auto":
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise InputError(
                "hosts=auto found no Slurm, Open MPI or TPU job; start it with srun, or give "
                "hosts.coordinator, hosts.count and hosts.rank"
            ) from error
        return
    for key in hosts if isinstance(hosts, Mapping) else ():
        check_choice("hosts key", key, _KEYS)
    if not isinstance(hosts, Mapping) or len(hosts) < len(_KEYS):
        raise InputError("give hosts=auto, or hosts.coordinator, hosts.count and hosts.rank")
    count = check_count("hosts.count", hosts["count"], 1, MAX_HOSTS)
    address = str(hosts["coordinator"])
    name, _, port = address.rpartition(":")
    if not (name and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"hosts.coordinator must be the first host's NAME:PORT, not {address!r}")
    jax.distributed.initialize(
        address,
        count,
        check_count("hosts.rank", hosts["rank"], 0, count - 1),
        # A host may resolve its own name to loopback, as Debian does, where no other reaches it.
        coordinator_bind_address=address if _ONE_INTERFACE.fullmatch(name) else f"[::]:{port}",
        cluster_detection_method="deactivate",
    )


def count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def rank() -> int:
    return jax.process_index() if jax.distributed.is_initialized() else 0


def is_first() -> bool:
    """Whether this is the first process, which alone writes files and prints."""
    return rank() == 0


def gathered(work: Callable[[], Result]) -> list[Result]:
    """Collects each process's result of `work`. An error in one is raised in all, so none hangs."""
    if count() == 1:
        return [work()]
    own: Result | Exception
    try:
        own = work()
    except Exception as error:
        own = error
    everyone = [pickle.loads(content) for content in _exchange(pickle.dumps(own))]
    for result in (own, *everyone):
        if isinstance(result, Exception):
            raise result
    return everyone


def by_first(work: Callable[[], Result]) -> Result:
    return cast(Result, gathered(lambda: work() if is_first() else None)[0])


def firsts(value: Result) -> Result:
    return by_first(lambda: value)


def shared(work: Callable[[list[Any]], list[Result]], items: list[Any]) -> list[Result]:
    """Deals the items out to the processes, and gives each process all the results in order."""
    parts = gathered(lambda: work(items[rank() :: count()]))
    return [parts[at % count()][at // count()] for at in range(len(items))]


def check_same(settings: Mapping[str, Any]) -> None:
    first, *others = gathered(lambda: settings)
    for number, other in enumerate(others, 1):
        for key in first:
            if first[key] != other.get(key):
                raise InputError(f"hosts 0 and {number} were given different settings for {key}")


def _exchange(content: bytes) -> list[bytes]:
    from jax.experimental.multihost_utils import process_allgather  # slow to import

    sizes = process_allgather(np.array(divmod(len(content), 2**30), np.int32))
    lengths = [int(high) * 2**30 + int(low) for high, low in sizes]
    # A power of two, since each size of message is compiled.
    step = 2 ** (min(max(lengths), _BYTES_AT_A_TIME // count()) - 1).bit_length()
    pieces = [
        process_allgather(np.frombuffer(content[at : at + step].ljust(step), np.uint8))
        for at in range(0, max(lengths), step)
    ]
    return [
        b"".join(piece[host].tobytes() for piece in pieces)[:length]
        for host, length in enumerate(lengths)
    ]
