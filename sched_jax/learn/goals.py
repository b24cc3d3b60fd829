"""What an episode is trained for: an objective, and the weight of the bytes that jobs send."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from ..backend.option import Option
from ..backend.pytree import PyTreeNode

# A percent of utility is about as hard to gain as this many of JCT, and so for bytes.
UTILITY_WORTH, BYTES_WORTH = 5.0, 0.5
_NODE_BYTE_COST = 0.02  # against a byte across racks; it keeps the sum above 0
_WEIGHTED_SHARE = {"jct": 0.15, "utility": 0.7}  # of the episodes, whose bandwidth weight is not 0


class Objective(Option):
    NAMES = ("jct", "utility")


class Goal(PyTreeNode):
    for_utility: Float[Array, "*episodes"]  # 0 or 1
    bandwidth_weight: Float[Array, "*episodes"]

    def weights(self) -> Float[Array, "*episodes 3"]:
        """Gives the weights of relative rises in JCT, falls in utility and rises in bytes."""
        rest, utility = 1 - self.bandwidth_weight, self.for_utility
        parts = (1 - utility) * rest, UTILITY_WORTH * utility * rest
        return jnp.stack([*parts, BYTES_WORTH * self.bandwidth_weight], axis=-1)


def costly_bytes(across_racks: Any, across_nodes: Any) -> Any:
    return across_racks + _NODE_BYTE_COST * across_nodes


@dataclass(frozen=True)
class Goals:
    """The distribution of the goals of training."""

    utility_share: float = 0.0
    bandwidth_weight: float | None = 0.0  # None: drawn
    is_input: bool = False  # whether the policy has the knobs `objective` and `bandwidth_weight`

    def draw(self, key: PRNGKeyArray, count: int) -> Goal:
        kind, weighted, size = jax.random.uniform(key, (3, count))
        for_utility = kind < self.utility_share
        share = jnp.where(for_utility, _WEIGHTED_SHARE["utility"], _WEIGHTED_SHARE["jct"])
        weight = (weighted < share) * size**2  # small weights are the useful ones
        if self.bandwidth_weight is not None:
            weight = jnp.full(count, self.bandwidth_weight, jnp.float32)
        return Goal(jnp.float32(for_utility), weight)

    def told(self, policies: Any, goal: Goal) -> Any:
        """Sets the knobs of stacked policies to their episodes' goals."""
        if not self.is_input:
            return policies
        objective = Objective(goal.for_utility.astype(jnp.int32))  # type: ignore[arg-type]
        return policies.replace(objective=objective, bandwidth_weight=goal.bandwidth_weight)
