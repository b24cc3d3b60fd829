"""The public base class of a user's own placer."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from ..backend.rows import first_best, get_row
from ..errors import PolicyError
from ..sim.interface import Observation
from ..sim.occupancy import Occupancy
from ..workload.resources import MILLI, Resources
from .placers import ModelPlacer, Need, NextNode


class Placer(ModelPlacer):
    """The base class of your own rule for choosing the nodes that a job runs on.

    Define `score`, and pass an instance as `placer=` to `make_policy`, `Priority` or `place`. Its
    fields are traced knobs. The policy decides how many GPUs each job gets. The job then takes
    GPUs from one node after another, always from the node of highest score that has one free.
    """

    def score(self, observation: Observation, need: Need) -> Float[Array, " nodes"]:
        """Scores each node as the next one for a job. It must be a pure JAX function.

        Args:
            observation: What the policy was shown.
            need: The job that is being placed: its `slot`, the `gpus` that it still lacks, and by
                node the GPUs that it has `taken` and those that are `free`. `gpu_job` is the
                allocation so far. `asks` has the `gpu_milli`, `cpu_milli` and `memory_mib` that it
                takes with each GPU, and `spare` the same of each node, with `gpu_milli` by GPU.

        Returns:
            One number for each node. A tie goes to the first node, and NaN counts as the lowest.
        """
        raise PolicyError(f"has a placer, {type(self).__name__}, that must define score()")

    def gpus_from(self, observation: Observation, need: Need, node: Int[Array, ""]) -> ArrayLike:
        """Limits the GPUs that the job takes from a node before the nodes are scored again.

        Args:
            observation: What the policy was shown.
            need: The job that is being placed, as for `score`.
            node: The node that scored highest.

        Returns:
            A count, which is raised to at least 1. By default it is all that the job lacks.
        """
        return need.gpus

    def score_gpus(
        self, observation: Observation, need: Need, node: Int[Array, ""]
    ) -> Float[Array, " bays"]:
        """Scores the GPUs of the chosen node, for a job that asks for a share of one.

        Args:
            observation: What the policy was shown.
            need: The job that is being placed, as for `score`.
            node: The node that scored highest.

        Returns:
            One number for each bay. By default the fullest GPU that has room wins.
        """
        return -get_row(need.spare.gpu_milli, node).astype(jnp.float32)

    def checked_gpu_scores(self, observation: Observation, need: Need, node: Array) -> Array:
        scores = self.score_gpus(observation, need, node)
        if (shape := jnp.shape(scores)) != need.gpu_job.shape[1:]:
            raise PolicyError(f"has a placer whose score_gpus must give one a bay, not {shape}")
        return jnp.nan_to_num(jnp.asarray(scores, jnp.float32), nan=-jnp.inf)

    def for_job(self, observation: Observation, start: Need) -> NextNode:
        asks, spare, cluster = start.asks, start.spare, observation.cluster
        if asks is None:  # only whole GPUs are being handed out
            asks = get_row(observation.request.resources, start.slot)
            asks = asks or Resources(jnp.int32(MILLI), jnp.int32(0), jnp.int32(0))
            spare = Occupancy.empty(cluster).spare(cluster, start.gpu_job)

        def next_node(need: Need) -> tuple[Array, Array]:
            need = need.replace(asks=asks, spare=spare)
            scores = self.score(observation, need)
            if (shape := jnp.shape(scores)) != need.free.shape:
                raise PolicyError(f"has a placer that must give one score a node, not {shape}")
            scores = jnp.nan_to_num(jnp.asarray(scores, jnp.float32), nan=-jnp.inf)
            node = first_best(need.free > 0, scores)
            most = jnp.asarray(self.gpus_from(observation, need, node), jnp.int32)
            return node, jnp.minimum(jnp.maximum(most, 1), need.gpus)

        return next_node
