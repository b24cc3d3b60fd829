"""The variants of `meta` that do not learn as they run, which it is compared with."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ...scenario.presets import Scenario
from ...workload import catalog
from .policy import Meta, placer_of


def frozen(policy: Meta) -> Meta:
    """Makes a policy act on its first belief, and measure nothing."""
    return policy.replace(placer=placer_of(policy).trusting(), measure_every=0)


def with_table(policy: Meta, excess: Float[Array, "types types"], links: Array) -> Meta:
    """Gives a policy one table of slowdowns, and the weights of links, in place of its belief."""
    placer = placer_of(policy)
    known = placer.prior.replace(
        mean=np.pad(excess, (0, len(placer.prior.mean) - len(excess))),
        basis=0 * placer.prior.basis,
        link_mean=links,
        link_basis=0 * placer.prior.link_basis,
        power=np.float32(1),
    )
    return frozen(policy.replace(placer=placer.replace(prior=known)))


def oracle_of(policy: Meta, scenario: Scenario) -> Meta:
    """Gives a policy the scenario's true table of slowdowns, in place of its belief."""
    table = catalog.excess_slowdowns(placer_of(policy).prior.types, scenario.physics.slowdowns)
    return with_table(policy, scenario.physics.interference * table, jnp.array([1.0, 1, 0]))
