from contextlib import nullcontext

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sched_jax.backend.lanes import serial
from sched_jax.learn.nets import diffusion
from sched_jax.learn.nets.sets import Members
from sched_jax.learn.optimiser import TrainState, decayed

OPTIMISED = True
MODES, UPPER_SHARE, SPREAD = (-1.0, 1.0), 0.7, 0.1


class Small(nn.Module):
    @nn.compact
    def __call__(self, noisy, level):
        hidden = jnp.append(noisy, diffusion.embed_level(level))
        for _ in range(2):
            hidden = nn.tanh(nn.Dense(32)(hidden))
        return nn.Dense(1)(hidden)[0]


def denoiser(params):
    return lambda noisy, level: Small().apply(params, noisy, level)


def denoising_error(denoise, clean, key):
    level_key, noise_key = jax.random.split(key)
    # Pure noise gets a share of its own, since every sample starts there.
    level = jnp.minimum(jax.random.uniform(level_key, maxval=1.2), 1)
    signal, sigma = diffusion.mixture(level)
    return (denoise(signal * clean + sigma * jax.random.normal(noise_key), level) - clean) ** 2


@pytest.fixture(scope="module")
def trained():
    def loss(params, key):
        mode_key, spread_key, key = jax.random.split(key, 3)
        upper = jax.random.bernoulli(mode_key, UPPER_SHARE, (256,))
        clean = jnp.where(upper, *MODES[::-1]) + SPREAD * jax.random.normal(spread_key, (256,))
        errors = jax.vmap(lambda x, key: denoising_error(denoiser(params), x, key))
        return errors(clean, jax.random.split(key, 256)).mean()

    def update(i, learner):
        gradient = jax.grad(loss)(learner.params, jax.random.key(i))
        return learner.descend(gradient, decayed(0.01, i / 3000))

    start = TrainState.of(Small().init(jax.random.key(0), 0.0, 0.0))
    return denoiser(lax.fori_loop(0, 3000, update, start).params)


def samples(denoise, draws, steps):
    noise = jax.random.normal(jax.random.key(1), (4000, draws))
    return np.asarray(jax.vmap(lambda noise: diffusion.sample(denoise, noise, steps))(noise))


@pytest.mark.parametrize("draws", [1, 30], ids=["ddim", "ddpm"])
def test_the_sampler_recovers_both_modes(trained, draws):
    drawn = samples(trained, draws, 30)
    near = [np.abs(drawn - mode) < 4 * SPREAD for mode in MODES]
    assert near[1].mean() == pytest.approx(UPPER_SHARE, abs=0.04)
    assert near[0].mean() == pytest.approx(1 - UPPER_SHARE, abs=0.04)


def test_one_step_gives_the_mean_which_is_neither_mode(trained):
    assert np.abs(samples(trained, 1, 1) - 0.4).mean() < 0.1


@pytest.mark.parametrize("draws", [1, 100], ids=["ddim", "ddpm"])
def test_an_exact_denoiser_gives_its_gaussian(draws):
    def exact(noisy, level):
        signal, spread = diffusion.mixture(level)
        return 3 + 4 * signal * (noisy - 3 * signal) / (4 * signal**2 + spread**2)

    drawn = samples(exact, draws, 100)
    assert (drawn.mean(), drawn.std()) == pytest.approx((3, 2), abs=0.12)


@pytest.mark.parametrize("form", [nullcontext, serial])
def test_members_leave_out_the_other_rows(form):
    rows, members = jnp.array([[0.5, -1], [0.25, 2], [np.nan, np.inf]]), Members(jnp.int32(2))
    with form():
        negated, mean = members.map(jnp.negative, rows), members.mean(rows)
    np.testing.assert_equal(np.array(negated), [*-rows[:2], [0, 0]])
    np.testing.assert_allclose(mean, np.tanh(rows[:2]).mean(axis=0), atol=1e-3)
