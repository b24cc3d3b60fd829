"""Estimates what a batched JAX program costs on an H100, on a machine that has no GPU.

XLA's CUDA compiler gives the kernels of each loop body and the bytes that they move. A small run on
the CPU gives how often each body runs. It is a model, good to a factor of two or three.
"""

import importlib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import jax
from jax.sharding import make_single_device_sharding

from sched_jax.errors import InputError

_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 cuda_compute_capability { CAPABILITY }
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 85000000000
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 9 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
SECONDS_A_KERNEL, SECONDS_A_WAIT, BYTES_A_SECOND = 2e-6, 15e-6, 2.3e12  # assumed, not measured
OPERATIONS_A_SECOND = 1.5e13  # about half of what its cores can do at best

_PACKAGES = ("jax-cuda12-plugin", "jax-cuda12-pjrt", "nvidia-cuda-nvcc-cu12")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
_UPDATES = ("scatter", "dynamic-update-slice")
_MOVES = {"broadcast", "iota", "reshape", "slice", "transpose", *_UPDATES}
_SORT_STAGES = 21  # of a bitonic sort of 64 entries
_SECTOR = 32  # bytes that a scattered read or write costs at least


@dataclass
class Cost:
    """What a GPU does for a program, summed over the whole run."""

    kernels: float = 0
    waits: float = 0  # times that the host waits for a loop's or a branch's condition
    bytes: float = 0
    # The further time of the kernels whose arithmetic takes longer than moving their bytes.
    arithmetic_seconds: float = 0

    @property
    def seconds(self) -> float:
        launching = self.kernels * SECONDS_A_KERNEL + self.waits * SECONDS_A_WAIT
        return launching + self.bytes / BYTES_A_SECOND


@dataclass(frozen=True)
class _Instruction:
    opcode: str
    bytes: int  # of its result
    entries: int  # of its result
    operands: list[str]
    text: str  # all that follows the opcode

    def find(self, pattern: str) -> str:
        """Gives the pattern's group, or an empty string where the pattern is absent."""
        found = re.search(pattern, self.text)
        return found[1] if found else ""

    def called(self, role: str) -> str:
        return self.find(role + r"=%([\w.-]+)")


_Computation = dict[str, _Instruction]


def check_installed() -> None:
    """Refuses at once where XLA's CUDA compiler is absent, or is for another release of JAX."""
    jaxlib = metadata.version("jaxlib")
    for package in _PACKAGES:
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            version = None
        if version is None or (package.startswith("jax") and version != jaxlib):
            raise InputError(
                f"there is no GPU or TPU to measure, and an estimate needs {package} for jaxlib "
                f"{jaxlib}: pip install 'sched-jax[estimate]', and set JAX_PLATFORMS=cpu"
            )


def compile_for_h100(
    function: Callable[..., Any], *arguments: Any, capability: tuple[int, int] = (9, 0)
) -> str:
    """Gives the program's scheduled HLO. Arguments may be `ShapeDtypeStruct`s.

    Another `capability`, such as a T4's (7, 5), shows whether the program compiles for it.
    """
    target = _H100.replace("CAPABILITY", "major: {} minor: {}".format(*capability))
    jax.devices()  # loads the plug-ins
    topologies = importlib.import_module("jax.experimental.topologies")
    topology = topologies.get_topology_desc(
        f"sm{capability}", "cuda", target_config=target, topology="1x1x1"
    )
    sharding = make_single_device_sharding(topology.devices[0])
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type),
        jax.eval_shape(lambda *same: same, *arguments),
    )
    lowered = jax.jit(function).lower(*shapes)
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0}
    return str(lowered.compile(options).as_text())


def add_cost(total: Cost, hlo: str, runs_by_site: Mapping[int, int], batch: int) -> None:
    """Adds the cost of a compiled program on `batch` replicas to `total`.

    Its loops and branches are named `site_N`, as `counting.named` names them. A loop's body ran
    `runs_by_site[N]` times in all, and branch i of a conditional `runs_by_site[N + i]` times.
    """
    program, charged = _parse(hlo), set[int]()

    def counted(instruction: _Instruction, branch: int = 0) -> int:
        number = instruction.find(r'op_name="[^"]*site_(\d+)/(?:while|cond)"')
        if not number:
            raise RuntimeError(f"no count for {instruction.opcode}({instruction.text[:500]}")
        site = int(number) + branch
        if site in charged:  # XLA made two copies of it, whose runs were counted together
            return 0
        charged.add(site)
        return runs_by_site.get(site, 0)

    def add(name: str, runs: int) -> None:
        for instruction in program[name].values():
            if instruction.opcode == "while":
                if fixed := instruction.find(r'known_trip_count":\{"n":"(\d+)'):
                    add(instruction.called("body"), runs * int(fixed))
                    continue
                turns = counted(instruction)
                total.waits += runs + turns
                add(instruction.called("body"), turns)
                add(instruction.called("condition"), runs + turns)
            elif instruction.opcode == "conditional":
                total.waits += runs
                for index, branch in enumerate(_branches(instruction)):
                    add(branch, counted(instruction, index))
            elif instruction.opcode == "call":
                add(instruction.called("to_apply"), runs)
            elif instruction.opcode not in _FREE:
                moved = _traffic(program, name, instruction, batch)
                computing = _operations(program, name, instruction) / OPERATIONS_A_SECOND
                total.kernels += runs
                total.bytes += runs * moved
                total.arithmetic_seconds += runs * max(computing - moved / BYTES_A_SECOND, 0)

    add("ENTRY", 1)


def _branches(conditional: _Instruction) -> list[str]:
    if listed := conditional.find(r"branch_computations=\{(.*?)\}"):
        return re.findall(r"%([\w.-]+)", listed)
    return [conditional.called("false_computation"), conditional.called("true_computation")]


def _parse(hlo: str) -> dict[str, _Computation]:
    program: dict[str, _Computation] = {}
    computation: _Computation = {}
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY )?%([\w.-]+) \(.*\{$", line):
            computation = program["ENTRY" if header[1] else header[2]] = {}
        elif found := re.match(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z-]+)\((.*)", line):
            name, shapes, opcode, text = found.groups()
            operands = re.findall(r"%([\w.-]+)", text.split(")")[0])
            computation[name] = _Instruction(opcode, *_sizes(shapes), operands, text)
    return program


def _sizes(shapes: str) -> tuple[int, int]:
    """Counts the bytes and the entries of an array or a tuple."""
    arrays = [
        (int(bits or 8) // 8, math.prod(int(side) for side in sides.split(",") if side))
        for bits, sides in re.findall(r"\b(?:pred|b?[suf](\d+))\[([\d,]*)\]", shapes)
    ]
    return sum(width * entries for width, entries in arrays), sum(n for _, n in arrays)


def _operations(program: dict[str, _Computation], name: str, kernel: _Instruction) -> float:
    """Counts an operation for each entry that a kernel computes, reduces or compares."""
    if kernel.opcode == "fusion":
        inner = kernel.called("calls")
        return sum(_operations(program, inner, each) for each in program[inner].values())
    if kernel.opcode in _FREE or kernel.opcode in _MOVES:
        return 0
    if kernel.opcode == "reduce":
        return sum(program[name][operand].entries for operand in kernel.operands)
    return kernel.entries * (_SORT_STAGES if kernel.opcode == "sort" else 1)


def _traffic(program: dict[str, _Computation], name: str, kernel: _Instruction, batch: int) -> int:
    """Counts the bytes of operands and results, less what a fusion only indexes or updates."""
    read, written = [program[name][operand].bytes for operand in kernel.operands], kernel.bytes
    if kernel.opcode != "fusion":
        return written + sum(read)
    fused = program[kernel.called("calls")]

    def touched(value: str, whole: int) -> int:
        count = 0
        for user, use in fused.items():
            if value not in use.operands:
                continue
            is_first = use.operands[0] == value
            if use.opcode in ("bitcast", "reshape"):
                count += touched(user, whole)
            elif is_first and use.opcode in ("gather", "dynamic-slice", "slice"):
                count += max(use.bytes, _SECTOR * batch)
            elif not (is_first and use.opcode in _UPDATES):
                count += whole
        return min(count, whole)

    for use in fused.values():
        if use.opcode in _UPDATES:
            update = fused[use.operands[-1 if use.opcode == "scatter" else 1]]
            written = min(written, max(2 * update.bytes, _SECTOR * batch))
    return written + sum(
        touched(value, read[int(use.find(r"^(\d+)"))])
        for value, use in fused.items()
        if use.opcode == "parameter"
    )
