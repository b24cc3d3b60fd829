"""The tenants, deadlines and time limits of generated jobs."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from ..backend.pytree import PyTreeNode
from .jobs import MAX_SECONDS, Request

# A deadline over the job's duration, fitted to Chronus's trace: a lognormal, cut to this range.
_SLACK_MEDIAN, _SLACK_SIGMA, _SLACK_RANGE = 2.03, 0.30, (1.1, 5.0)
_LEAST_ACCURACY = 0.02  # of a time limit, which is the duration divided by it
_MINUTE = 60.0


class JobTerms(PyTreeNode):
    """The laws that they are drawn from. Where one is None, the jobs have no such column."""

    tenant_shares: Float[Array, " tenants"] | None = None
    deadline_share: float | None = None
    limit_accuracy: float | None = None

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
        return request
