"""The protocol by which cloning and reinforcement learning train a policy."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from ..backend.lanes import is_serial
from ..backend.pytree import PyTreeNode
from ..backend.rows import first_true, get_row, greatest, update_rows
from ..errors import PolicyError
from ..sim.interface import Decision, Observation, Policy

_RULED_OUT = -1e9  # finite, so that no gradient is NaN
_TIE = 4e-6  # like options must not be told apart by how a device rounds their logits


class Choices(PyTreeNode):
    """The choices that led to a decision. One with fewer than two allowed options is ignored."""

    inputs: Any  # of `logits`: a pytree whose arrays have the leading axes of `chosen`
    allowed: Bool[Array, "*choices options"]
    chosen: Int[Array, "*choices"]


class Actor(Policy):
    """The base class of a policy whose network makes choices, each among a few options.

    Define `logits` and `act`, and every method of `train` applies. Outside training, each choice
    takes its best option.
    """

    params: Any = struct.field(default=None, kw_only=True)

    def logits(self, inputs: Any) -> Float[Array, " options"]:
        """Scores the options of one choice, from `inputs` and `self.params` alone."""
        raise PolicyError(f"{type(self).__name__} must define logits()")

    def act(
        self, memory: Any, observation: Observation, key: PRNGKeyArray | None
    ) -> tuple[Any, Decision, Any]:
        """Decides by calling `choose`.

        Args:
            memory: What `init` or the last decision gave.
            observation: The cluster.
            key: A random key in training, and otherwise None. Pass it on to `choose`.

        Returns:
            The new memory, the `Decision`, and what `choose` returned. Choices of several kinds
            go in a tuple.
        """
        raise PolicyError(f"{type(self).__name__} must define act()")

    def label(self, choices: Any, observation: Observation, decision: Decision) -> Any:
        """Gives the `chosen` options that are closest to a teacher's decision. Cloning needs it."""
        raise PolicyError(f"{type(self).__name__} must define label() to be cloned from a teacher")

    def choose(
        self, inputs: Any, allowed: Bool[Array, "*choices options"], key: PRNGKeyArray | None
    ) -> Choices:
        """Makes one choice, or one for each row of `allowed`.

        Args:
            inputs: The inputs of `logits`, with the same leading axes as `allowed`.
            allowed: Marks the options that can be taken.
            key: A random key to draw from the softmax of the logits, or None to take the highest.

        Returns:
            A record whose field `chosen` has each choice's option, or 0 where none is allowed.
        """
        allowed = jnp.asarray(allowed, bool)
        return Choices(inputs, allowed, pick(self._scores(inputs, allowed), allowed, key))

    def decide(
        self, memory: Any, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Any, Decision]:
        return self.act(memory, observation, None)[:2]

    def _scores(self, inputs: Any, allowed: Array) -> Float[Array, "*choices options"]:
        """Is the first half of `choose`: it gives the checked `logits` of each choice."""

        def score(inputs: Any) -> Array:
            scores = jnp.asarray(self.logits(inputs), jnp.float32)
            if scores.shape != allowed.shape[-1:]:
                raise PolicyError(
                    f"logits() gave the shape {scores.shape} for a choice among "
                    f"{allowed.shape[-1]} options"
                )
            return scores

        axes = allowed.shape[:-1]
        if any(jnp.shape(leaf)[: len(axes)] != axes for leaf in jax.tree.leaves(inputs)):
            raise PolicyError(f"choose() needs inputs whose leading axes are {axes}, as in allowed")
        if is_serial() and len(axes) == 1:
            # A CPU core skips the empty rows, and its one kernel cannot multiply two matrices.
            blank = jnp.zeros(allowed.shape, jnp.float32)
            return update_rows(
                allowed.any(axis=1), lambda i, _: (i, score(get_row(inputs, i))), blank
            )
        return jnp.asarray(_over_choices(score, allowed)(inputs))


def pick(
    scores: Float[Array, "*choices options"],
    allowed: Bool[Array, "*choices options"],
    key: PRNGKeyArray | None,
) -> Int[Array, "*choices"]:
    """Is the second half of `Actor.choose`, for logits that are known already."""
    if key is not None:
        scores += jax.random.gumbel(key, scores.shape, jnp.float32)

    def best(scores: Array, allowed: Array) -> Array:
        scores = jnp.nan_to_num(scores, nan=_RULED_OUT)
        top = greatest(jnp.where(allowed, scores, -jnp.inf))
        return first_true(allowed & (scores >= top - _TIE * jnp.abs(top))) % len(allowed)

    return jnp.asarray(_over_choices(best, allowed)(scores, allowed))


def _over_choices(function: Any, allowed: Array) -> Any:
    for _ in allowed.shape[:-1]:
        function = jax.vmap(function)
    return function


def scores_of(actor: Actor, params: Any, choices: Choices) -> Float[Array, "*choices options"]:
    """Gives the outputs of an actor's network under other parameters."""
    return actor.replace(params=params)._scores(choices.inputs, choices.allowed)


def log_probabilities(
    actor: Actor, params: Any, choices: Choices
) -> Float[Array, "*choices options"]:
    scores = scores_of(actor, params, choices)
    return jax.nn.log_softmax(jnp.where(choices.allowed, scores, _RULED_OUT))


def of_chosen(by_option: Float[Array, "*choices options"], choices: Choices) -> Array:
    is_chosen = jnp.arange(by_option.shape[-1]) == choices.chosen[..., None]
    return jnp.where(is_chosen, by_option, 0).sum(axis=-1)
