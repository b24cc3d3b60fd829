"""The tenants, deadlines, time limits and node limits of generated jobs."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from ..backend.pytree import PyTreeNode
from ..backend.rows import gather
from .jobs import MAX_SECONDS, NodeRequest, Request

# A deadline over the job's duration, fitted to Chronus's trace: a lognormal, cut to this range.
_SLACK_MEDIAN, _SLACK_SIGMA, _SLACK_RANGE = 2.03, 0.30, (1.1, 5.0)
_LEAST_ACCURACY = 0.02  # of a time limit, which is the duration divided by it
_MINUTE = 60.0


class NodeTerms(PyTreeNode):
    """The law of the nodes to which a generated job is limited."""

    shares: Float[Array, " 3"]  # as `NODE_SHARES` lists them
    capacity: Int[Array, " sets"]  # in GPUs
    # For each set and each count of GPUs: the fewest nodes, and the most GPUs on one of them.
    counts: Int[Array, "sets sizes"]
    parts: Int[Array, "sets sizes"]

    def drawn(self, request: Request, key: PRNGKeyArray) -> Request:
        """Draws a job's set from those that can hold it, in proportion to their GPUs."""
        gpus = request.gpus
        uniform = jax.random.uniform(jax.random.fold_in(key, 2), (4, len(gpus)), minval=2.0**-24)
        is_limited, is_counted, is_exclusive = uniform[:3] <= self.shares[:, None]
        holds = (self.capacity >= gpus[:, None]) & (jnp.arange(len(self.capacity)) > 0)
        sums = jnp.cumsum(self.capacity * holds, axis=1)
        own = jnp.sum(sums < uniform[3][:, None] * sums[:, -1:], axis=1, dtype=jnp.int32)
        own, cell = own * is_limited, own * is_limited * self.counts.shape[1] + gpus
        count, part = gather((self.counts.ravel(), self.parts.ravel()), cell)
        most = jnp.minimum(request.max_gpus, gather(self.capacity, own))
        return request.replace(
            min_gpus=jnp.where(is_counted, gpus, request.min_gpus),
            max_gpus=jnp.where(is_counted, gpus, most),
            nodes=NodeRequest(
                own[:, None],
                count * is_counted,
                jnp.where(is_counted, part, self.capacity[0]),
                is_exclusive,
            ),
        )


class JobTerms(PyTreeNode):
    """The laws that they are drawn from. Where one is None, the jobs have no such column."""

    tenant_shares: Float[Array, " tenants"] | None = None
    deadline_share: float | None = None
    limit_accuracy: float | None = None
    nodes: NodeTerms | None = None

    def drawn(
        self, request: Request, duration: Float[Array, " jobs"], key: PRNGKeyArray
    ) -> Request:
        if not jax.tree.leaves(self):
            return request
        uniform = jax.random.uniform(
            jax.random.fold_in(key, 1), (4, len(duration)), minval=2.0**-24
        )
        if self.tenant_shares is not None:
            is_past = uniform[0][:, None] > jnp.cumsum(self.tenant_shares)[:-1]
            request = request.replace(tenant=is_past.sum(axis=1, dtype=jnp.int32))
        if self.deadline_share is not None:
            slack = _SLACK_MEDIAN * jnp.exp(_SLACK_SIGMA * jax.scipy.special.ndtri(uniform[1]))
            deadline = duration * jnp.clip(slack, *_SLACK_RANGE)
            has_one = uniform[2] <= self.deadline_share
            request = request.replace(deadline=jnp.where(has_one, deadline, jnp.inf))
        if self.limit_accuracy is not None:
            accuracy = jnp.maximum(uniform[3] ** (1 / self.limit_accuracy - 1), _LEAST_ACCURACY)
            limit = _MINUTE * jnp.ceil(duration / accuracy / _MINUTE)
            request = request.replace(time_limit=jnp.minimum(limit, MAX_SECONDS))
        return request if self.nodes is None else self.nodes.drawn(request, key)
