"""JAX would differentiate the engine wrongly, so every way of asking must raise an error."""

import functools

import jax
import jax.numpy as jnp
import pytest

import sched_jax as sj

KEY = jax.random.key(0)


@functools.cache
def built():
    scenario = sj.make_scenario(workload={"jobs": 8})
    return sj.make_sim(scenario), sj.make_env(scenario)


def by_setting(key):
    def mean_jct(value):
        sim = built()[0].with_settings({key: value})
        return sim.rollout(sj.make_policy("fifo"), KEY)["mean_jct"]

    return mean_jct


def by_knob(value):
    policy = sj.make_policy("gavel").replace(interval=value)
    return built()[0].rollout(policy, KEY)["mean_jct"]


def by_step(value):
    sim, policy = built()[0], sj.make_policy("gavel").replace(interval=value)
    return sim.step(policy, sim.init(policy, KEY)).now


def by_action(value):
    env = built()[1]
    episode, seen = env.reset(KEY)
    return env.step(episode, sj.Decision(seen.gpu_job, wake_after=value)).reward


@pytest.mark.parametrize(
    "function",
    [by_setting("physics.pause"), by_setting("cluster.nic_gbps"), by_knob, by_step, by_action],
)
def test_a_derivative_is_refused(function):
    built()  # which cannot be done under a transformation
    for derivative in (jax.grad(function), jax.jacfwd(jax.jit(function))):
        with pytest.raises(sj.InputError, match="no derivative"):
            jax.eval_shape(derivative, 30.0)


def test_a_loss_may_still_step_an_environment_by_priorities():
    env = built()[1]

    def loss(weight):
        episode, seen = env.reset(KEY)
        return weight * env.step(episode, weight * seen.remaining).reward

    value, slope = jax.jit(jax.value_and_grad(loss))(jnp.float32(2))
    assert slope < 0 and slope == pytest.approx(value / 2)
