"""Sums over the members of a set, as a user's optimised program computes them."""

import numpy as np
import pytest

from sched_jax.backend import native
from sched_jax.learn.nets.sets import Members

OPTIMISED = True


@pytest.mark.parametrize("width", [18, 34, 130, 514])
def test_the_mean_of_rows_that_are_two_past_a_power_of_two(width):
    """XLA once miscompiled such a read, which crashed `dars` on 500 nodes."""

    def mean(rows, count):
        return native.kernel(lambda: Members(count).mean(rows))

    given = (np.random.default_rng(0).normal(size=(32, width)).astype(np.float32), np.int32(29))
    (found,) = native.lower(mean, given).compile()(*given)
    np.testing.assert_allclose(found, np.tanh(given[0][:29]).mean(axis=0), atol=1e-2)
