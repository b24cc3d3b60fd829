"""What training computes does not depend on the number of cores."""

import hashlib
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

from sched_jax.backend.compiler import Compiler, guarded_jit
from sched_jax.backend.native import kernel


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def digest_of_products():
    gradient = guarded_jit(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()))
    results = [
        gradient(normal(105, 64), normal(20_000, 105)),
        guarded_jit(jnp.matmul)(normal(193, 64), normal(64, 193)),
        Compiler().call(lambda x: kernel(lambda: jnp.sort(x.T @ x)), normal(20_000, 105)),
    ]
    return hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in results)).hexdigest()


def test_products_are_the_same_on_any_number_of_threads():
    def on(threads):
        variables = os.environ | {"PJRT_NPROC": threads, "JAX_PLATFORMS": "cpu"}
        return subprocess.check_output([sys.executable, __file__], env=variables)

    assert on("1") == on("7")


def test_a_product_in_blocks_is_the_product():
    left, right, axes = normal(9, 3, 70, 5), normal(70, 11, 3, 9), "abkc,kdba->bcd"
    found = guarded_jit(lambda *both: jnp.einsum(axes, *both))(left, right)
    np.testing.assert_allclose(found, np.einsum(axes, left, right), atol=1e-3)


if __name__ == "__main__":
    print(digest_of_products())
