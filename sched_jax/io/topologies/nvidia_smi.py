"""The links between a node's GPUs, from `nvidia-smi topo -m`."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..text import lines_of
from .description import Description

# Assumed, in one direction: an NVLink, and PCIe from the nearest to the farthest.
_NVLINK_GBPS = 200
_PCIE_GBPS = {"PIX": 100, "PXB": 100, "PHB": 80, "NODE": 64, "SYS": 48, "SOC": 48}
_GPU_ROW = re.compile(r"(?i)GPU\d+")


def _gpu_rows(text: str) -> list[tuple[int, list[str]]]:
    split = enumerate((re.findall(r'[^\s,;|"]+', line) for line in lines_of(text.upper())), 1)
    return [
        (number, words[1:])
        for number, words in split
        if len(words) > 1
        and _GPU_ROW.fullmatch(words[0])
        and not re.match("GPU|CPU|NIC|MLX", words[1])
    ]


def is_nvidia_smi(text: str) -> bool:
    return any(words[0] == "X" for _, words in _gpu_rows(text[:65_536]))


def read_nvidia_smi(path: Path, text: str) -> Description:
    """Reads a node's bandwidth, as the narrowest link of the widest tree that joins its GPUs."""
    rows = _gpu_rows(text)
    gbps, pairs = np.zeros((len(rows), len(rows))), Counter[str]()
    for own, (number, words) in enumerate(rows):
        links = words[: len(rows)]
        more = words[len(rows) : len(rows) + 1] if own == len(rows) - 1 else []
        if len(links) < len(rows) or links[own] != "X" or any(w.startswith("NV") for w in more):
            raise InputError(
                f"{path}, line {number}: expected links to {len(rows)} GPUs, with X for its own"
            )
        for other, link in enumerate(links[:own]):
            bonded = re.fullmatch("NV([1-9][0-9]?)", link)
            if not (bonded or link in _PCIE_GBPS) or link != rows[other][1][own]:
                raise InputError(
                    f"{path}, line {number}: {link[:20]!r} is unknown, or differs from its mirror"
                )
            gbps[own, other] = _NVLINK_GBPS * int(bonded[1]) if bonded else _PCIE_GBPS[link]
            pairs[link] += 1
    keys: dict[str, float] = {"gpus_per_node": len(rows)}
    if len(rows) > 1:
        from scipy.sparse.csgraph import minimum_spanning_tree  # slow to import

        keys["inside_node_gbps"] = float(-minimum_spanning_tree(-gbps).data.max())
    return Description(path, "nvidia_smi", keys, counts=dict(pairs))
