"""The time and memory of one replica of a very large cluster, compiling included."""

import time

from sched_jax.run.comparison import Comparison
from sched_jax.scenario.building import make_scenario

from .timing import cold_compilation, in_new_process

_NODES, _GPUS_PER_NODE, _JOBS = 65_536, 8, 36_000
_SIZES = [2**power for power in range(3, 11)]  # 8 to 1,024 GPUs, equally often


def measure_fleet() -> list[str]:
    seconds, peak = in_new_process(_run)
    return [
        f"{_JOBS:,} jobs on {_NODES * _GPUS_PER_NODE:,} GPUs under fifo, with physics=ideal: "
        f"{peak:.2f} GB, {seconds:,.0f} s with compiling."
    ]


def _run() -> float:
    cluster = {"nodes": _NODES, "gpus_per_node": _GPUS_PER_NODE, "nodes_per_rack": 16}
    workload = {"jobs": _JOBS, "sizes": "lognormal", "gpus": _SIZES}
    workload["gpu_shares"] = [1] * len(_SIZES)
    with cold_compilation():
        began = time.perf_counter()
        scenario = make_scenario(cluster=cluster, workload=workload, physics="ideal", load=0.9)
        Comparison(scenario, ["fifo"], replicas=1).run(cores=1)
        return time.perf_counter() - began
