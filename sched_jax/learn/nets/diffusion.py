"""Gaussian diffusion whose network predicts the clean sample.

A noise level runs from 0, a clean sample, to 1, pure noise, on Nichol and Dhariwal's cosine
schedule. Levels are continuous, so one network serves any number of steps.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ...backend.rows import get_row

# From a noisy sample and its level, to a guess at the clean sample.
DenoiseFn = Callable[[Float[Array, "*shape"], Float[Array, ""]], Float[Array, "*shape"]]

_FREQUENCIES = (0.5, 1.0)


def mixture(level: Float[Array, ""]) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Gives the weights of the clean sample and of unit noise at a noise level."""
    return jnp.cos(level * math.pi / 2), jnp.sin(level * math.pi / 2)


def embed_level(level: Float[Array, ""]) -> Float[Array, " embedding"]:
    angles = level * math.pi * jnp.array(_FREQUENCIES, jnp.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)])


def reverse_step(
    denoise: DenoiseFn,
    noisy: Float[Array, "*shape"],
    noise: Float[Array, " draws *shape"],
    step: Array | int,
    steps: int,
) -> Float[Array, "*shape"]:
    level, next_level = (jnp.float32(steps - step - ahead) / steps for ahead in (0, 1))
    (signal, sigma), (next_signal, next_sigma) = mixture(level), mixture(next_level)
    clean = denoise(noisy, level)
    implied = (noisy - signal * clean) / sigma
    if len(noise) > 1:
        # DDPM's posterior keeps this share of the old noise, and draws the rest anew.
        kept = signal * next_sigma / (next_signal * sigma)
        implied = kept * implied + jnp.sqrt(1 - kept**2) * get_row(noise, jnp.int32(step + 1))
    return next_signal * clean + next_sigma * implied


def sample(
    denoise: DenoiseFn, noise: Float[Array, " draws *shape"], steps: int
) -> Float[Array, "*shape"]:
    """Samples by DDIM (Song et al.) from one draw of noise, or DDPM (Ho et al.) from one a step."""
    assert len(noise) in (1, steps)
    clean: Array = lax.fori_loop(
        0, steps, lambda step, noisy: reverse_step(denoise, noisy, noise, step, steps), noise[0]
    )
    return clean
