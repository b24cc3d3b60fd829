"""The objects that `kubectl get -o json` lists, and the resources that they name."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...workload.jobs import MAX_JOBS
from .json_lists import expecting, is_json, objects, without_banner

GIB = 2**30
WHOLE_GPUS = (
    *("nvidia.com/gpu", "amd.com/gpu", "gpu.intel.com/i915", "gpu.intel.com/xe"),
    *("habana.ai/gaudi", "alibabacloud.com/gpu-count", "volcano.sh/gpu-number"),
)
MIG_PREFIX = "nvidia.com/mig-"
TIME_SLICES = "nvidia.com/gpu.shared"
# The labels that name a node's type of GPU. Those that come first are preferred.
TYPE_LABELS = (
    *("nvidia.com/gpu.product", "amd.com/gpu.product-name", "cloud.google.com/gke-accelerator"),
    *("karpenter.k8s.aws/instance-gpu-name", "eks.amazonaws.com/instance-gpu-name"),
    *("k8s.amazonaws.com/accelerator", "gpu.nvidia.com/class", "aliyun.accelerator/nvidia_name"),
    *("alibabacloud.com/gpu-card-model", "accelerator"),
)
COMMANDS = {"Pod": "kubectl get pods -A -o json", "Node": "kubectl get nodes -o json"}
_QUANTITY = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE]([-+]?[0-9]{1,2})|([a-zA-Z]*))")
_FACTORS = {"": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_FACTORS |= {letter: 1000.0**power for power, letter in enumerate("kMGTPE", 1)}
_FACTORS |= {f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)}
_HEAD = 2**20  # of the text, in which its kind shows
_MARK = re.compile(r'"(apiVersion|creationTimestamp|allocatable|containers)"\s*:')
_ITEMS, _BODY = re.compile(r'"items"\s*:\s*\['), re.compile(r'"(spec|status)"\s*:')
_YAML = re.compile(r"(?m)^apiVersion: v1\s*$")


def is_kubernetes(text: str) -> bool:
    if _YAML.search(text, 0, 4096):
        return True
    return bool(_MARK.search(text, 0, _HEAD)) and is_json(_without_banner(text))


def _without_banner(text: str) -> str:
    return without_banner(text, "items|metadata")


def items(path: Path, text: str, wanted: str) -> Iterator[tuple[int, str, Any]]:
    """Yields each object with its line and its kind. The file must have one of the `wanted` kind.

    It may be kubectl's list, the API's own, or the objects that `jq` took from either.
    """
    if not is_json(text := _without_banner(text)):
        raise InputError(f"{path}: is Kubernetes's YAML; run {COMMANDS[wanted]}")
    # A pod's volumes have `items` too.
    listed, body = _ITEMS.search(text, 0, _HEAD), _BODY.search(text, 0, _HEAD)
    is_list = listed and not (body and body.start() < listed.start())
    kinds = set()
    for count, (line, entry) in enumerate(objects(path, text, "items" if is_list else None), 1):
        if count > MAX_JOBS:
            raise InputError(f"{path}: more than the limit of {MAX_JOBS:,} objects")
        with expecting("an object of Kubernetes", f"{path}, line {line}"):
            # The API's own lists do not give each object's kind.
            kind = "Pod" if "containers" in part(entry, "spec") else str(entry.get("kind"))
            kind = "Node" if "allocatable" in part(entry, "status") else kind
        kinds.add(kind)
        yield line, kind, entry
    if wanted not in kinds:
        advice = {"Pod": "give it as trace=", "Node": "give it as cluster.file="}
        for kind in kinds & advice.keys():
            raise InputError(f"{path}: holds {kind.lower()}s; {advice[kind]}")
        raise InputError(f"{path}: lists no {wanted.lower()}; run {COMMANDS[wanted]}")


def part(entry: Any, *keys: str) -> Any:
    """Follows keys into an object. A part that is left out, or null, is empty."""
    for key in keys:
        entry = entry.get(key) or {}
    return entry


def quantity(name: str, value: object) -> float:
    """Reads an amount such as `500m`, `16Gi` or `1e3`."""
    found = _QUANTITY.fullmatch(str(value).strip())
    if found and (found[3] or "") in _FACTORS:
        amount = float(f"{found[1]}e{found[2] or 0}") * _FACTORS[found[3] or ""]
        if amount < 2**63:
            return amount
    raise ValueError(f"{name} must be a quantity such as 2, 500m or 16Gi, not {str(value)[:40]!r}")


def quantities(resources: Mapping[str, object]) -> dict[str, float]:
    return {name: quantity(name, value) for name, value in resources.items()}
