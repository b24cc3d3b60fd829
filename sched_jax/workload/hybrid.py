"""Jobs with data, tensor and pipeline parallelism, and the bytes that each kind sends.

Such a job is a pipeline whose stages each have `dp` tensor groups of `tp` GPUs. A mapping is still
a count for each node and stage: the GPUs of a stage on one node form as many whole groups as they
can, and any others belong to a group that is split between nodes.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .pipeline import Pipeline, Stage, following, previous


class HybridStage(Stage):
    """A stage whose workers each talk to one worker, not all, of the stages on either side.

    Links are full duplex, so the bytes are those that a worker sends.
    """

    tensor: Float[Array, "*stages"]  # bytes on an edge of its tensor group's ring
    group: Int[Array, "*stages"]  # GPUs in a tensor group

    def exchange(self, before: Array, here: Array, after: Array) -> tuple[Array, Array]:
        inside = self.tensor + (here == self.replicas) * self.ring
        inside += self.backward * (before > 0) + self.forward * (after > 0)
        activations = self.backward * jnp.maximum(here - before, 0)
        activations += self.forward * jnp.maximum(here - after, 0)
        # Each GPU of a group holds other parameters, and so has a ring of gradients of its own.
        rings = jnp.minimum(jnp.minimum(here, self.group), self.replicas - here)
        is_split = here % self.group > 0
        return inside, activations + rings * self.ring + is_split * self.tensor

    def total_weight(self) -> Array:
        ring_edges = jnp.clip(self.replicas // self.group - 1, 0, 2)
        tensor_edges = jnp.minimum(self.group - 1, 2)
        return self.ring * ring_edges + self.tensor * tensor_edges + self.backward + self.forward

    def heaviest_among(self, left: Array) -> Array:
        tensor = jnp.where((self.group > 1) & (left >= self.group), self.tensor, -1)
        return jnp.maximum(tensor, self._heaviest(left > self.group, left > 0))

    def heaviest_to(self, taken: Array) -> Array:
        ring = jnp.where(taken >= self.group, self.ring, -1)
        backward = jnp.where(previous(taken) > taken, self.backward, -1)
        forward = jnp.where(following(taken) > taken, self.forward, -1)
        # A group that has been begun is completed first, whatever the other edges weigh.
        others = jnp.maximum(ring, jnp.maximum(backward, forward))
        return jnp.where(taken % self.group > 0, jnp.inf, others)


class Hybrid(Pipeline):
    """The profile of a job with all three kinds of parallelism. `replicas` is `dp` times `tp`."""

    tensor_bytes: Float[Array, "*jobs stages"]  # that one worker sends to its group in a step
    tensor_degree: Int[Array, "*jobs stages"]  # 1 past the last stage

    @property
    def stages(self) -> HybridStage:
        after, copies = following(self.replicas), self.replicas // self.tensor_degree
        forward = jnp.where(after > 0, self.activation_bytes, 0)
        return HybridStage(
            compute=self.compute,
            replicas=self.replicas,
            backward=previous(forward),
            forward=forward,
            ring=2 * jnp.maximum(copies - 1, 0) / jnp.maximum(copies, 1) * self.parameter_bytes,
            before=previous(self.replicas),
            after=after,
            tensor=self.tensor_bytes,
            group=self.tensor_degree,
        )
