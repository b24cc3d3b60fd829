"""How fast a model trains: the step-time formula and its parameters."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ..backend.pytree import PyTreeNode
from ..cluster.cluster import Cluster

_BATCHES_TRIED = 12


def _divide_up(amount: Array, parts: Array) -> Array:
    # In floats, because CPUs do not vectorise integer division; the factor absorbs the
    # approximate division of GPUs.
    return jnp.ceil(amount / parts * (1 - 4e-7))


class Step(PyTreeNode):
    """What one training step of a placed job consists of, before the network has its say."""

    overlapped_compute: Float[Array, "*jobs"]  # seconds of the last micro-batch
    serial_compute: Float[Array, "*jobs"]  # seconds of the micro-batches before it
    latency: Float[Array, "*jobs"]
    edge_bytes: Float[Array, "*jobs"]  # over each edge of the ring
    overlap: Float[Array, "*jobs"]

    def seconds(self, bandwidth: Float[Array, "*#jobs"]) -> Float[Array, "*#jobs"]:
        communication = self.edge_bytes / bandwidth + self.latency
        longer = jnp.maximum(self.overlapped_compute, communication)
        ratio = jnp.minimum(self.overlapped_compute, communication) / longer
        # The overlap-norm of the two, through exp and log because `pow` is not vectorised.
        excess = jnp.exp(self.overlap * jnp.log(jnp.maximum(ratio, 1e-12)))
        return self.serial_compute + longer * jnp.exp(jnp.log(1 + excess) / self.overlap)


class Profile(PyTreeNode):
    """The parameters of models, or of the jobs that train them. Times are in seconds."""

    compute_fixed: Float[Array, "*jobs"]
    compute_per_sample: Float[Array, "*jobs"]
    solo_factor: Float[Array, "*jobs"]  # on that, for one GPU, which waits for no straggler
    gradient_bytes: Float[Array, "*jobs"]
    latency_per_gpu: Float[Array, "*jobs"]
    latency_per_node: Float[Array, "*jobs"]
    overlap: Float[Array, "*jobs"]  # 1: none; large: communication hides behind compute
    min_local_batch: Float[Array, "*jobs"]
    max_local_batch: Float[Array, "*jobs"]  # beyond it, a GPU accumulates gradients
    min_batch: Float[Array, "*jobs"]
    max_batch: Float[Array, "*jobs"]
    least_steps: Float[Array, "*jobs"]  # to converge, however large the batch
    noise_scale: Float[Array, "*jobs"]  # the batch size at which twice as many are needed
    gpu_speed: Float[Array, "*jobs types"]  # of compute, on each of the cluster's GPU types

    def steps(self, batch: Float[Array, "*#jobs"]) -> Float[Array, "*#jobs"]:
        """Steps to convergence at a fixed global batch size."""
        return self.least_steps * (1 + self.noise_scale / batch)

    def step(
        self,
        batch: Float[Array, "*#jobs"],
        gpus: Int[Array, "*#jobs"],
        nodes: Int[Array, "*#jobs"],
        gpu_speed: Float[Array, "*#jobs"],
    ) -> Step:
        workers = jnp.maximum(gpus, 1).astype(jnp.float32)
        local_batch = _divide_up(batch, workers)
        micro_batches = _divide_up(local_batch, self.max_local_batch)
        samples = _divide_up(local_batch, micro_batches)
        per_sample = self.compute_per_sample * jnp.where(workers > 1, 1, self.solo_factor)
        compute = (self.compute_fixed + per_sample * samples) / gpu_speed
        return Step(
            overlapped_compute=compute,
            serial_compute=compute * (micro_batches - 1),
            latency=self.latency_per_gpu * (workers - 1)
            + self.latency_per_node * jnp.maximum(nodes - 1, 0),
            edge_bytes=2 * (workers - 1) / workers * self.gradient_bytes,
            overlap=self.overlap,
        )

    def ideal_run_time(
        self, cluster: Cluster, batch: Float[Array, "*#jobs"], gpus: Int[Array, "*#jobs"]
    ) -> Float[Array, "*#jobs"]:
        """Seconds to convergence alone, on the fewest nodes, of the fastest GPU type."""
        nodes, bandwidth = cluster.best_case(gpus)
        step = self.step(batch, gpus, nodes, self.gpu_speed.max(axis=-1))
        return self.steps(batch) * step.seconds(bandwidth)

    def best_batches(
        self, cluster: Cluster, gpus: Int[Array, " sizes"]
    ) -> tuple[Float[Array, " sizes"], Float[Array, " sizes"]]:
        """For one job, the batch size that converges soonest on each count, and how soon."""
        lowest = jnp.clip(self.min_local_batch * gpus, self.min_batch, self.max_batch)
        spacing = jnp.linspace(0, 1, _BATCHES_TRIED)[:, None]
        local = jnp.round(lowest * jnp.exp(spacing * jnp.log(self.max_batch / lowest)) / gpus)
        batches = jnp.clip(local * gpus, self.min_batch, self.max_batch)
        run_times = self.ideal_run_time(cluster, batches, gpus)
        soonest = run_times.min(axis=0)
        return jnp.where(run_times <= soonest * (1 + 1e-5), batches, 0).max(axis=0), soonest
