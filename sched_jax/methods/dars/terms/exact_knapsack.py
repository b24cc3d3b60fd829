"""Finds the best sizes for jobs whose GPU types are settled, by dynamic programming."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ....backend.lanes import Flag, highest_of_lanes, is_serial
from ....backend.rows import first_true, gather, get_row, greatest, set_row
from ....policies.knapsack import Offer


def best_sizes(
    count: Int[Array, ""],
    offers: Offer,
    gpu_type: Int[Array, " jobs"],
    pools: Int[Array, " types"],
    unused: Float[Array, "types gpus_plus_one"],
) -> Int[Array, " jobs"]:
    """Gives the sizes of highest total value for the first `count` rows of `offers`.

    `unused` is the value of leaving each number of GPUs idle. A job's choice is compared only with
    the sum for the jobs behind it, so that small values late in the queue survive rounding.
    """
    length = unused.shape[1]
    Tables = tuple[Array, Array]

    def of_job(position: Array) -> tuple[Array, Array, Array]:
        offer, kind = get_row((offers, gpu_type), position)
        return offer.gpus, get_row(offer.values, kind), kind

    def add_job(step: Array, tables: Tables) -> Tables:
        by_type, behind = tables
        position = longest - 1 - step
        gpus, values, kind = of_job(position)
        best = get_row(by_type, kind)
        padded = jnp.concatenate([jnp.full(length, -jnp.inf), best])

        def try_size(column: Array, most: Array) -> Array:
            start = jnp.maximum(length - get_row(gpus, column), 0).astype(jnp.uint32)
            shifted = lax.dynamic_slice_in_dim(padded, start, length)
            return jnp.maximum(most, shifted + get_row(values, column))

        is_job: Flag
        if is_serial():
            with_job, is_job = lax.fori_loop(0, len(gpus), try_size, best), True
        else:
            shifted = gather(padded, length + jnp.arange(length) - gpus[:, None])
            with_job = jnp.maximum(best, (shifted + values[:, None]).max(axis=0))
            is_job = position < count
        return set_row(by_type, kind, with_job, where=is_job), set_row(behind, position, best)

    longest = highest_of_lanes(count)
    tables = (unused, jnp.zeros((len(gpu_type), length), jnp.float32))
    _, behind = lax.fori_loop(0, longest, add_job, tables)

    def grant(position: Array, granted: Tables) -> Tables:
        left, sizes = granted
        gpus, values, kind = of_job(position)
        free, others = get_row(left, kind), get_row(behind, position)
        sums = jnp.where(gpus <= free, values + gather(others, free - gpus), -jnp.inf)
        highest = greatest(sums)
        best = get_row(gpus, first_true(sums == highest))
        size = jnp.where(highest >= get_row(others, free), best, 0)
        return set_row(left, kind, free - size), set_row(sizes, position, size)

    sizes: Array = lax.fori_loop(0, count, grant, (pools, jnp.zeros_like(gpu_type)))[1]
    return sizes
