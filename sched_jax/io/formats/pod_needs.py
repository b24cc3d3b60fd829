"""What one pod of Kubernetes needs: GPUs or a share of one, CPUs, memory and a type of GPU."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ...cluster.features import mig_share
from .kubernetes import (
    GIB,
    MIG_PREFIX,
    TIME_SLICES,
    TYPE_LABELS,
    WHOLE_GPUS,
    part,
    quantities,
    quantity,
)
from .records import ReadSpec

_DEVICES = (*WHOLE_GPUS, "volcano.sh/vgpu-number")
# Per cent of each of those devices, under HAMi and Volcano.
_OF_EACH = (
    *("nvidia.com/gpucores", "nvidia.com/gpumem-percentage"),
    *("volcano.sh/vgpu-cores", "volcano.sh/vgpu-memory-percentage"),
)
# Per cent of a GPU in all, under Koordinator and Tencent's GPU manager.
PER_CENT = (
    *("koordinator.sh/gpu", "koordinator.sh/gpu-core", "koordinator.sh/gpu-memory-ratio"),
    "tencent.com/vcuda-core",
)
_BY_MEMORY = (
    *("nvidia.com/gpumem", "aliyun.com/gpu-mem", "volcano.sh/gpu-memory"),
    *("volcano.sh/vgpu-memory", "koordinator.sh/gpu-memory"),
)
_OF_EVERY_NODE = ("kubernetes.io/os", "kubernetes.io/arch", "nvidia.com/gpu.present")
# What a note says of the pods to which each doubt applies.
_UNSIZED = "ask for GPU memory and not for a share, so they get whole GPUs"
_SLICED = "ask for time slices, and get a whole GPU for each unless read.shards_per_gpu is set"
_CLAIMS = "have resource claims, whose devices a list of pods does not show and are not counted"
_SELECTS = "select nodes by other labels than the type of GPU, which do not limit where they run"


def needs_of(pod: Any, spec: ReadSpec, doubts: Counter[str]) -> dict[str, Any]:
    """Gives the pod's columns, and counts in `doubts` what had to be assumed."""
    body, marks, own = pod["spec"], part(pod, "metadata", "annotations"), set[str]()

    def of_container(container: Any) -> Counter[str]:
        # A limit stands for the request where there is none.
        given = {
            **part(container, "resources", "limits"),
            **part(container, "resources", "requests"),
        }
        asked = quantities(given)
        amounts: Any = {key: asked[key] for key in asked.keys() & {"cpu", "memory"}}
        return Counter(amounts | {"gpus": _gpus(asked, spec, own)})

    # Init containers run one by one before the others, beside the sidecars that have started.
    sidecars, at_start = Counter[str](), Counter[str]()
    for container in body.get("initContainers") or ():
        at_start |= (together := sidecars + of_container(container))
        sidecars = together if container.get("restartPolicy") == "Always" else sidecars
    total: dict[str, float] = {**(sum(map(of_container, body["containers"]), sidecars) | at_start)}
    total |= quantities(part(body, "resources", "requests"))
    cpus, memory = (
        total.get(key, 0) + quantity(key, part(body, "overhead").get(key, 0))
        for key in ("cpu", "memory")
    )
    gpus = _annotated(marks, total.get("gpus", 0), own)
    types, selectors = _selected(body)
    if body.get("resourceClaims"):
        own.add(_CLAIMS)
    if gpus and selectors - {*TYPE_LABELS, *_OF_EVERY_NODE}:
        own.add(_SELECTS)
    doubts.update(sorted(own))
    return {"num_gpus": gpus, "cpus": cpus, "memory_gb": memory / GIB, "gpu_type": types}


def _gpus(asked: Mapping[str, float], spec: ReadSpec, doubts: set[str]) -> float:
    """Adds up the GPUs of one container."""
    share, in_all = (max(asked.get(key, 0) for key in keys) / 100 for keys in (_OF_EACH, PER_CENT))
    devices = sum(asked.get(name, 0) for name in _DEVICES)
    if not (share or in_all) and any(asked.get(name) for name in _BY_MEMORY):
        doubts.add(_UNSIZED)
        devices = devices or 1
    if (slices := asked.get(TIME_SLICES, 0)) and not spec.shards_per_gpu:
        doubts.add(_SLICED)
    mig = sum(
        count * (1 if spec.mig == "whole" else mig_share(name))
        for name, count in asked.items()
        if name.startswith(MIG_PREFIX)
    )
    # A share is of one GPU, so a container with parts of several takes them whole.
    whole = min(share, 1) if share and devices <= 1 else devices
    return (in_all or whole) + mig + slices / (spec.shards_per_gpu or 1)


def _annotated(marks: Mapping[str, str], gpus: float, doubts: set[str]) -> float:
    """Reads the shares that the KAI and Run:ai schedulers, and Alibaba's, keep in annotations."""

    def number(key: str, default: float) -> float:
        return quantity(key, marks.get(key, default))

    devices = number("gpu-fraction-num-devices", number("alibabacloud.com/gpu-count", gpus))
    share = number("gpu-fraction", number("alibabacloud.com/gpu-milli", 0) / 1000)
    if not share and "gpu-memory" in marks:
        doubts.add(_UNSIZED)
        return max(devices, 1)
    return share if share and devices <= 1 else devices


def _selected(body: Any) -> tuple[str, set[str]]:
    """Gives the types of GPU that a pod may have, and all the labels by which it selects nodes."""
    selector = part(body, "nodeSelector")
    affinity = part(
        body, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"
    )
    terms = [term.get("matchExpressions") or () for term in affinity.get("nodeSelectorTerms") or ()]
    labels, types = set(selector), []
    for term in terms:
        own = [each for each in term if each["key"] in TYPE_LABELS and each["operator"] == "In"]
        labels |= {f"{each['key']} {each['operator']}" for each in term if each not in own}
        types.append([str(name) for each in own[:1] for name in each["values"]])
    # A node must meet any one of the terms, so one that names no type allows all.
    allowed = [name for own in types for name in own] if all(types) else []
    named = [str(selector[label]) for label in TYPE_LABELS if label in selector][:1]
    return "|".join(dict.fromkeys(named or allowed)), labels
