"""Measurements of jobs' speeds, and the models that are fitted to them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from ...backend.compiler import guarded_jit
from ...backend.pytree import PyTreeNode
from ...learn.optimiser import TrainState, decayed
from ...policies.weights import Params
from .slowdown import GATE_WIDTH, SlowdownModel
from .spread import SPREAD_FEATURES, SPREAD_TERMS

MEMBERS = 16
SAMPLE_NODES = 4  # a sample keeps the job's most crowded nodes
_RANK = 2
_NOISE = 0.04  # of a sample's logarithm: the measurement's error, and the model's own
_UPDATES, _RATE = 400, 0.1
_RIDGE = 0.02


class Samples(PyTreeNode):
    type: Int[Array, "*samples"]
    neighbours: Float[Array, "*samples nodes rows"]  # each type's share of the job's nodes
    features: Float[Array, "*samples features"]
    slowdown: Float[Array, "*samples"]  # speed alone and ideally placed, over the speed seen
    taken: Bool[Array, "*samples"]

    @staticmethod
    def empty(size: int, types: tuple[str, ...]) -> "Samples":
        return Samples(
            jnp.zeros(size, jnp.int32),
            jnp.zeros((size, SAMPLE_NODES, len(types) + 1), jnp.float32),
            jnp.zeros((size, SPREAD_FEATURES), jnp.float32),
            jnp.ones(size, jnp.float32),
            jnp.zeros(size, bool),
        )

    def with_one_spare_row(self, types: tuple[str, ...]) -> "Samples":
        """Puts all other job types in one last row, as the ensemble and the linear fit have it."""
        known, spare = np.split(np.asarray(self.neighbours), [len(types)], axis=-1)
        neighbours = np.concatenate([known, spare.sum(axis=-1, keepdims=True)], axis=-1)
        return self.replace(type=np.minimum(self.type, len(types)), neighbours=neighbours)

    @property
    def count(self) -> int:
        return int(np.sum(self.taken))


@guarded_jit
def predict(model: SlowdownModel, samples: Samples) -> Float[Array, "members samples"]:
    """Gives each member's prediction of the logarithm of each sample's slowdown."""

    def of_member(member: SlowdownModel) -> Array:
        crowding = (member.excess[samples.type][:, None] * samples.neighbours).sum(axis=2)
        return jnp.log1p(crowding.max(axis=1)) + jnp.log1p(member.spreading(samples.features.T))

    return jax.vmap(of_member)(model)


def _draw_prior(key: PRNGKeyArray, types: tuple[str, ...]) -> Params:
    """Draws each member's parameters from a standard normal, in pairs of opposite sign."""
    rows = len(types) + 1
    shapes = {
        "level": (1, 1),
        "sensitivity": (rows, 1),
        "pressure": (1, rows),
        "needs": (rows, 1, _RANK),
        "uses": (1, rows, _RANK),
        "pairs": (rows, rows),
        "weights": (SPREAD_TERMS,),
        "hidden": (SPREAD_FEATURES + 1, GATE_WIDTH),
        "head": (GATE_WIDTH,),
    }
    keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
    halves = {n: jax.random.normal(keys[n], (MEMBERS // 2, *shape)) for n, shape in shapes.items()}
    return {name: jnp.concatenate([half, -half]) for name, half in halves.items()}


def _ensemble_of(params: Params, types: tuple[str, ...]) -> SlowdownModel:
    """Builds the ensemble's models from their parameters.

    A pair's slowdown combines one job type's sensitivity, the other's pressure, and the resources
    that they compete for.
    """
    log_excess = (
        params["level"]
        + 0.6 * (params["sensitivity"] + params["pressure"])
        + 0.3 * (params["needs"] * params["uses"]).sum(axis=-1)
        + 0.4 * params["pairs"]
    )
    return SlowdownModel(
        types,
        excess=0.5 * jnp.exp(jnp.minimum(log_excess, 4)),
        weights=jnp.array([[1, 1, 0.1, 1]]) * jnp.exp(0.7 * params["weights"]),
        gate=(params["hidden"], 0.2 * params["head"]),
    )


@partial(guarded_jit, static_argnames="types")
def fit_ensemble(samples: Samples, key: PRNGKeyArray, types: tuple[str, ...]) -> SlowdownModel:
    """Fits an ensemble to the samples.

    Each member fits its own noisy copy of the samples, and is held to its own draw from the
    prior (Pearce et al., 2020). Members then differ where samples are lacking.
    """
    anchors = _draw_prior(key, types)
    noise = jax.random.normal(jax.random.fold_in(key, 1), (len(samples.taken), MEMBERS // 2)).T
    targets = jnp.log(samples.slowdown)[None] + _NOISE * jnp.concatenate([noise, -noise])

    def loss(params: Params) -> Array:
        errors = (predict(_ensemble_of(params, types), samples) - targets) / _NOISE
        drift = sum(jnp.sum((params[name] - anchors[name]) ** 2) for name in params)
        # Nearly linear in large errors, so that a sample that it cannot explain does not rule.
        misfit = 8 * (jnp.sqrt(1 + errors**2 / 4) - 1)
        return jnp.where(samples.taken[None], misfit, 0).sum() + drift

    def update(index: Array, state: TrainState) -> TrainState:
        return state.descend(jax.grad(loss)(state.params), decayed(_RATE, index / _UPDATES))

    fitted: TrainState = lax.fori_loop(0, _UPDATES, update, TrainState.of(anchors))
    return _ensemble_of(fitted.params, types)


def fit_linear(samples: Samples, types: tuple[str, ...], ridge: float = _RIDGE) -> SlowdownModel:
    """Fits slowdown linearly to the neighbours on a job's most crowded node and to its spread.

    A pair's coefficient has parts that are common to all, to its row and to its column. The last
    term of the spread, a job's slowness on its type of GPU, is known and so is not fitted.
    """
    from sklearn.linear_model import Ridge  # slow to import, and only needed here

    taken, rows = np.asarray(samples.taken), len(types) + 1
    kind, shares, features, slowdown = (
        np.asarray(array)[taken]
        for array in (samples.type, samples.neighbours[:, 0], samples.features, samples.slowdown)
    )
    own, total = np.eye(rows)[kind], shares.sum(axis=1, keepdims=True)
    pairs = (own[:, :, None] * shares[:, None]).reshape(len(kind), -1)
    parts = [2 * total, own * total, shares, pairs, 2 * features[:, : SPREAD_TERMS - 1]]
    unknown = slowdown - 1 - features[:, SPREAD_TERMS - 1]
    fit = Ridge(ridge, fit_intercept=False).fit(np.hstack(parts), unknown, slowdown**-2)
    common, by_row, by_column, by_pair, weights = np.split(
        fit.coef_, np.cumsum([part.shape[1] for part in parts[:-1]])
    )
    excess = 2 * common + by_row[:, None] + by_column + by_pair.reshape(rows, rows)
    fitted = (excess, np.append(2 * weights, 1))
    arrays = (jnp.asarray(np.maximum(array, 0)[None], jnp.float32) for array in fitted)
    return SlowdownModel(types, next(arrays), next(arrays), None)
