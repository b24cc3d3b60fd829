import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sched_jax.backend import counts, lanes, native, rows, segments, tournament
from sched_jax.policies.queue import Queue, order_by_repair, order_by_sort

OPTIMISED = True


def twelve(low, high):
    return st.lists(st.integers(low, high), min_size=12, max_size=12).map(
        lambda values: np.array(values, np.int32)
    )


@pytest.mark.parametrize(
    "method", [segments.reduce_by_loop, segments.reduce_by_scatter, segments.reduce_by_pairs]
)
@given(ids=twelve(0, 4), values=twelve(-9, 9), how=st.sampled_from(["add", "min", "max"]))
def test_segment_reductions(method, ids, values, how):
    reduce = {"add": sum, "min": min, "max": max}[how]
    got = jax.jit(method, static_argnums=0)(how, jnp.zeros(5, jnp.int32), ids, values)
    assert got.tolist() == [reduce([0, *values[ids == i]]) for i in range(5)]


@given(ids=twelve(0, 4))
def test_ring_predecessor(ids):
    expected, last = np.zeros(12, int), np.zeros(5, np.int32)
    for i in set(ids):
        members = np.flatnonzero(ids == i)
        expected[members], last[i] = np.roll(members, 1), members[-1]
    assert jax.jit(segments.previous_by_sort)(ids, last).tolist() == expected.tolist()
    assert jax.jit(segments.previous_by_pairs)(ids).tolist() == expected.tolist()


@pytest.mark.parametrize("method", [order_by_repair, order_by_sort])
@settings(max_examples=200)
@given(order=st.permutations(range(12)), members=twelve(0, 1), key=twelve(0, 2), tie=twelve(0, 1))
def test_the_queue_sorts_stably_from_any_order(method, order, members, key, tie):
    key = np.where(key == 2, np.inf, key)
    before = Queue(jnp.array(order), 8, jnp.isin(jnp.arange(12), jnp.array(order[:8])))
    got = jax.jit(method)(before, members > 0, key, tie).tolist()
    so_far = [slot for slot in order[:8] + sorted(order[8:]) if members[slot]]
    assert got[: len(so_far)] == sorted(so_far, key=lambda s: (key[s], tie[s]))


@jax.jit
def leaders(gains, length, position, gain):
    """Finds them by the method of a CPU core, and by that of lanes."""
    with lanes.serial():
        by_tree = tournament.ranking(gains, length)
    rankings = (by_tree, tournament.ranking(gains, length))
    return [ranking.with_gain(position, gain).leader for ranking in rankings]


@settings(max_examples=100)
@given(
    gains=twelve(-1, 3), length=st.integers(1, 12), at=st.integers(0, 11), gain=st.integers(-1, 4)
)
def test_the_first_of_the_highest_gains_leads(gains, length, at, gain):
    found = leaders(np.float32(gains), length, at % length, np.float32(gain))
    gains[at % length] = gain
    expected = np.maximum(gains[:length], 0)
    assert [(int(p), float(g)) for p, g in found] == [(expected.argmax(), expected.max())] * 2


@settings(max_examples=100)
@given(st.lists(st.floats(width=32, allow_subnormal=False), min_size=3, max_size=3))
def test_extremes_through_integers(values):
    values = np.float32(values)
    got = [float(jax.jit(function)(values)) for function in (rows.least, rows.greatest)]
    np.testing.assert_equal(np.add(got, 0), np.add([values.min(), values.max()], 0))


@pytest.mark.parametrize("count", [0, 1, 32, 33, 70])
def test_gather_first_reaches_the_count_in_any_block(count):
    values, indices = np.arange(100.0, 170.0, dtype=np.float32), np.arange(70)[::-1].copy()
    found = jax.jit(rows.gather_first)(values, indices, count)
    np.testing.assert_array_equal(found[:count], values[indices][:count])


def test_an_inner_loop_of_a_kernel_reads_the_outer_counter_before_it_is_raised():
    def stamp(due):
        def turn(carry):
            step, stamps = carry
            return step + 1, rows.update_rows(due == step, lambda i, _: (i, step), stamps)

        start = (jnp.int32(0), jnp.zeros_like(due))
        return native.kernel(lambda: jax.lax.while_loop(lambda c: c[0] <= due.max(), turn, start))

    due = np.int32([2, 0, 1, 1, 3])
    ((_, stamps),) = native.lower(stamp, (due,)).compile()(due)
    np.testing.assert_array_equal(stamps, due)


def test_counts_are_exact_even_where_division_is_not():
    class Inexact(np.ndarray):
        def __truediv__(self, other):
            return np.float32(self) * (1 / np.float32(other))  # as a GPU may divide

    amounts, parts = np.arange(5000)[:, None], np.arange(1, 200)
    for each in (jnp.asarray(amounts), amounts.view(Inexact)):
        np.testing.assert_array_equal(counts.divide_up(each, parts), -(-amounts // parts))
