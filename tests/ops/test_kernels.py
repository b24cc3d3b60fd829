"""A function gives the same result inside a Pallas kernel, here interpreted, as in plain JAX."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from matrix import HAS_TRITON, needs_triton

from sched_jax import InputError
from sched_jax.ops import kernels

# No side is a power of two, so every tile has padding. Zeros there would win a maximum.
MATRICES = -np.random.default_rng(0).integers(1, 40, (3, 5, 3)).astype(np.float32) / 2
INDICES = np.int32([0, 3, 9])  # the last is out of range


def halve_until_small(x, i):
    return lax.while_loop(lambda c: c[0].min() < -i - 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))


# An operation on `x + 1` reads a tile, and one on `x` reads the kernel's input in memory.
SUPPORTED = {
    "reductions": lambda x, i: (
        x.max(0),
        (x + 1).sum(1),
        (-x).min(),
        (x < 0).all(),
        (x == 0).any(),
    ),
    "slices": lambda x, i: (x[1:4], (x + 1)[2:, 1], lax.dynamic_slice_in_dim(x + 1, i, 2), x[i]),
    "updates": lambda x, i: lax.dynamic_update_slice(x, x[:2, :2] + 1, (i, 1)),
    "joins": lambda x, i: (jnp.concatenate([x, x[:2] + 1]), jnp.stack(jnp.unstack(x + 1, axis=1))),
    "reshapes": lambda x, i: (x.reshape(3, 5), (x + 1).reshape(3, 5), jnp.cumsum((x + 1).T, 1)),
    "gathers": lambda x, i: jnp.take((x + 1)[:, 0], i - jnp.arange(6), mode="clip"),
    "products": lambda x, i: (x[:, 0] + 1) @ (x + 1),
    "rounding": lambda x, i: jnp.round(x),
    "loops": halve_until_small,
    "branches": lambda x, i: lax.cond(i > 0, lambda: x.sum(), lambda: jnp.float32(7)),
}
UNSUPPORTED = {
    "a sort": lambda x, i: x.sort(),
    "a stride": lambda x, i: lax.slice(x, (0, 0), (5, 3), (2, 1)),
    "a reversed sum": lambda x, i: lax.cumsum(x, reverse=True),
    "too large a tile": lambda x, i: (x.ravel()[:, None] * jnp.ones(5000)).sum(1),
}


def traced(function):
    return jax.jit(jax.vmap(lambda x, i: function(x, i))).trace(MATRICES, INDICES)


def fused(function):
    return lambda x, i: kernels.fused(lambda: function(x, i))


def run(program):
    return program.lower().compile()(MATRICES, INDICES)


@pytest.mark.parametrize("name", [*SUPPORTED, *UNSUPPORTED])
def test_a_kernel_gives_the_plain_result_or_is_left_out(name, monkeypatch):
    monkeypatch.setenv("SCHED_JAX_PALLAS", "interpret")
    function = (SUPPORTED | UNSUPPORTED)[name]
    program = traced(fused(function))
    assert ("pallas_call" in str(program.jaxpr)) == (name in SUPPORTED and HAS_TRITON)
    chex.assert_trees_all_equal(run(program), run(traced(function)))


@pytest.mark.parametrize("name", SUPPORTED)
def test_it_is_a_triton_kernel_for_cuda_only(name, monkeypatch):
    monkeypatch.setenv("SCHED_JAX_PALLAS", "1")
    program = traced(fused(SUPPORTED[name]))
    for platform in ("cuda", "tpu", "cpu"):
        module = program.lower(lowering_platforms=(platform,)).as_text()
        assert ("xla.gpu.triton" in module) == (platform == "cuda" and HAS_TRITON)


@needs_triton
def test_rows_past_the_count_are_zero(monkeypatch):
    monkeypatch.setenv("SCHED_JAX_PALLAS", "interpret")

    def rows(x, count):
        return kernels.fused_rows(lambda row: 2 * x[row], count, 5, plain=pytest.fail)

    is_filled = np.arange(5) < INDICES[:, None]
    np.testing.assert_equal(np.asarray(run(traced(rows))), 2 * MATRICES * is_filled[:, :, None])


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("SCHED_JAX_PALLAS", "yes")
    with pytest.raises(InputError, match="SCHED_JAX_PALLAS"):
        kernels.setting()
