"""A task with a known answer: in state s, the best action is twice s."""

from functools import partial

import jax
import jax.numpy as jnp

from sched_jax.learn.nets import diffusion
from sched_jax.methods.dars.terms.experience import Experience

STEPS = 4
START = {"gain": jnp.zeros(1), "log_spread": jnp.full(1, -0.7)}


class ToyTask:
    def __init__(self, diffusing=False):
        self.diffusing = diffusing

    def reward(self, state, action):
        return -jnp.sum((action - 2 * state) ** 2, axis=(-1, -2))

    def paired_losses(self, pairs, key):
        state = jax.random.normal(key, (len(pairs["gain"]), 1, 1, 1))
        return -self.reward(state, pairs["gain"][..., None] * state)

    @partial(jax.jit, static_argnums=(0, 3))
    def collect(self, params, key, episodes):
        state_key, key = jax.random.split(key)
        state = jax.random.normal(state_key, (episodes, STEPS, 1, 1))
        explore = jax.vmap(jax.vmap(lambda state, key: self.explore(params, state, key)))
        action = explore(state, jax.random.split(key, (episodes, STEPS)))
        every = jnp.ones((episodes, STEPS), bool)
        goes_on = every & (jnp.arange(STEPS) < STEPS - 1)
        return Experience(
            state, action, every[..., None], self.reward(state, action), goes_on, every
        )

    def explore(self, params, state, key):
        noise = jax.random.normal(key, (2, 1, 1))
        if self.diffusing:
            return diffusion.sample(self.denoiser(params, state), noise[:1], 3) + 0.5 * noise[1]
        mean, log_spread = self.gaussian(params, state)
        return mean + jnp.exp(log_spread) * noise[0]

    def denoiser(self, params, state):
        return lambda noisy, level: 0.9 * params["gain"] * state + 0.1 * noisy

    def gaussian(self, params, state):
        return params["gain"] * state, params["log_spread"]

    def new_critic(self, key):
        return {"terms": 0.01 * jax.random.normal(key, (4,))}

    def value(self, critic, state, action):
        s, a = state[0, 0], action[0, 0]
        return 10 * critic["terms"] @ jnp.stack([a * a, a * s, s * s, 1.0])
