"""Refuses work that would not fit in memory."""

from contextlib import suppress
from pathlib import Path

import psutil

from ..errors import InputError

# A container's limit, which psutil does not see.
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes() -> int:
    limits = [psutil.virtual_memory().available]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return int(min(limits))


def check_memory(needed_bytes: float, advice: str) -> None:
    if needed_bytes > (available := available_bytes()):
        raise InputError(
            f"this would take about {needed_bytes / 1e9:,.1f} GB of memory, but "
            f"{available / 1e9:,.1f} GB are free; {advice}"
        )
