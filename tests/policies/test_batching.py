"""Every policy gives the same results side by side as in turn.

These are a file of their own so that another worker than the contract's can compile them.
"""

import os
import platform
import subprocess
import sys

import jax
import numpy as np
from matrix import CASES, cases, outcome
from test_contract import LOADS, each_loop_is_one_cpu_kernel  # noqa: F401

UNFUSED = " --xla_cpu_max_isa=AVX"  # which has no fused multiply-add


# From the last, so that each worker finds the other's serial programs in the cache.
@cases([*dict.fromkeys([*CASES, ("gavel", "pollux")])][::-1])
def test_batching_by_vmap_gives_the_results_of_serial(name, case, request):
    """Here the lanes share one cluster, as they do in `compare`.

    Fused multiply-adds round the two programs differently, which can turn a near tie and so a whole
    replica. That may happen to two of the 16. On x86, which can switch those instructions off, the
    case must then agree in every replica without them.
    """
    differing, flags = set(), os.environ.get("XLA_FLAGS", "")
    for load in LOADS:
        together = outcome(name, case, 4, load=load, vectorised=True)
        for key, in_turn in outcome(name, case, 4, load=load).items():
            is_close = np.isclose(together[key], in_turn, rtol=1e-4, atol=1e-3, equal_nan=True)
            differing |= {(load, int(replica)) for replica in np.nonzero(~is_close)[0]}
    assert len(differing) <= (0 if UNFUSED in flags else 2)
    if differing and jax.default_backend() == "cpu" and platform.machine() == "x86_64":
        again = [sys.executable, "-m", "pytest", f"{request.path}::{request.node.name}"]
        subprocess.run(again, env=os.environ | {"XLA_FLAGS": flags + UNFUSED}, check=True)
