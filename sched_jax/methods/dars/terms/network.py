"""The denoiser. No parameter depends on the number, or order, of jobs or nodes."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from ....backend.rows import gather
from ....cluster.cluster import mean_over_nodes
from ....learn.nets.diffusion import DenoiseFn, embed_level
from ....learn.nets.sets import Dense, times
from ....policies.weights import Params
from .projection import NUM_TERMS
from .view import GOAL_FEATURES, JOB_FEATURES, NODE_FEATURES, View

WIDTH = 32
_PAIR_FEATURES = NODE_FEATURES + 7
_OUTPUTS = NUM_TERMS + _PAIR_FEATURES

Rows = Float[Array, "jobs terms_and_nodes"]


class Layers(nn.Module):
    """The network's layers. Each method processes one job."""

    def setup(self) -> None:
        zeros = nn.initializers.zeros
        self.embedding, self.context = Dense(WIDTH), Dense(WIDTH)
        self.step, self.hidden = Dense(WIDTH, use_bias=False), Dense(WIDTH)
        self.direct = Dense(GOAL_FEATURES * _OUTPUTS, use_bias=False, kernel_init=zeros)
        self.head = Dense(GOAL_FEATURES * _OUTPUTS, use_bias=False, kernel_init=zeros)

    def embed(self, features: Array) -> Array:
        return self.embedding(features)

    def encode(
        self, features: Array, embedded: Array, pooled: Array, goal: Array
    ) -> tuple[Array, Array]:
        """Computes the part of the outputs that is the same at every denoising step."""
        context = self.context(jnp.concatenate([jnp.tanh(embedded), pooled]))
        return context, _for_goal(self.direct(features), goal)

    def respond(self, encoded: tuple[Array, Array], noisy: Array, goal: Array) -> Array:
        context, direct = encoded
        hidden = jnp.tanh(context + self.step(noisy))
        return direct + _for_goal(self.head(hidden + jnp.tanh(self.hidden(hidden))), goal)


def _for_goal(outputs: Array, goal: Array) -> Array:
    """Mixes one set of outputs for each part of the goal, so that objectives do not interfere."""
    parts = outputs.reshape(GOAL_FEATURES, _OUTPUTS)
    return sum((goal[i] * parts[i] for i in range(1, GOAL_FEATURES)), goal[0] * parts[0])


def denoiser(params: Params, view: View) -> DenoiseFn:
    """Runs the encoder once, and returns a function that runs the rest on a noisy sample.

    A job's affinity for a node is a weighted sum of their features.
    """

    def call(method: str, *inputs: Any) -> Any:
        return Layers().apply({"params": params}, *inputs, method=method)

    members = view.members
    embedded = members.map(partial(call, "embed"), view.jobs)
    pooled = members.mean(embedded)
    encoded = members.map(lambda *job: call("encode", *job, pooled, view.goal), view.jobs, embedded)

    def respond(noisy: Rows, level: Array) -> Array:
        others, embedding = members.mean(noisy), embed_level(level)

        def respond_job(row: Array, held: Array, type_speed: Array, code: Any) -> Array:
            affinity = jnp.tanh(row[NUM_TERMS:] / 2)
            speed = gather(type_speed, view.node_type)
            own = [
                affinity,
                times(affinity, view.smoothing),
                others[NUM_TERMS:],
                held,
                times(held, view.smoothing),
                2 * (1 - speed),
                jnp.ones_like(held),
            ]
            pairs = jnp.concatenate([jnp.stack(own), view.nodes])
            summary = mean_over_nodes(pairs * affinity, view.is_real)
            inputs = [jnp.tanh(row[:NUM_TERMS] / 4), others[:NUM_TERMS] / 4, summary, embedding]
            outputs = call("respond", code, jnp.concatenate(inputs), view.goal)
            return jnp.concatenate([outputs[:NUM_TERMS], times(outputs[NUM_TERMS:], pairs)])

        return members.map(respond_job, noisy, view.held, view.type_speed, encoded)

    return respond


def gaussian_mean(params: Params, view: View) -> Rows:
    """Gives the mean of the Gaussian baseline, in one pass of the network."""
    nothing = jnp.zeros((len(view.jobs), NUM_TERMS + len(view.node_type)), jnp.float32)
    return denoiser(params, view)(nothing, jnp.float32(1))


def initial_params(key: PRNGKeyArray) -> Params:
    def touch_every_layer(layers: Layers) -> None:
        features, goal = jnp.zeros(JOB_FEATURES), jnp.zeros(GOAL_FEATURES)
        embedded = layers.embed(features)
        noisy = jnp.zeros(2 * NUM_TERMS + _PAIR_FEATURES + len(embed_level(jnp.float32(0))))
        layers.respond(layers.encode(features, embedded, embedded, goal), noisy, goal)

    return dict(Layers().init(key, method=touch_every_layer)["params"])
