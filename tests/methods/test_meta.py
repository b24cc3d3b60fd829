"""Meta-learning on tasks with known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sched_jax.learn import maml as meta


class Bowls:
    """A task's loss is its steepness times the squared distance from its centre."""

    centres, steepness = np.float32([[1, 3], [3, 1]]), np.float32([[1, 4], [4, 1]])
    count = 2

    def losses(self, params, tasks, key):
        centre, steepness = (
            table[tasks][:, None, None] for table in (self.centres, self.steepness)
        )
        return jnp.sum(steepness * (params["at"] - centre) ** 2, axis=-1)


def probes(rate, pairs, steps):
    inner = meta.Adaptation(Bowls(), rate, 0.3, 2 * pairs)
    like, centres, taken = {"at": jnp.zeros(2)}, jnp.zeros((2, 2)), []
    for key in jax.random.split(jax.random.key(0), steps + 1):
        taken.append(inner.probe(like, centres, np.arange(2), key, arms=3))
        centres = jax.vmap(lambda probe: probe.step(probe.centre, rate))(taken[-1])
    return taken[:-1], taken[-1]


def test_the_meta_gradient_matches_finite_differences():
    steps, query = probes(0.8, 16, steps=2)

    @jax.jit
    def objective(flat):
        def of_task(steps, query):
            return meta.adapted_loss(flat, steps, query, 0.8, second_order=True)

        return jax.vmap(of_task)(steps, query).mean()

    second, first = (
        meta.meta_gradient(jnp.zeros(2), steps, query, 0.8, second_order=order)
        for order in (True, False)
    )
    differences = [(objective(step) - objective(-step)) / 4e-3 for step in 2e-3 * jnp.eye(2)]
    np.testing.assert_allclose(second, differences, rtol=5e-3)
    assert np.abs(first - second).max() > 0.1 * np.abs(second).max()
    at_adapted = jax.vmap(lambda probe: jax.grad(probe.loss)(probe.centre))(query)
    np.testing.assert_allclose(first, at_adapted.mean(axis=0), rtol=1e-4)


def test_a_probe_has_the_gradient_and_curvature_of_the_true_loss():
    probe = jax.tree.map(lambda array: array[0], probes(0, 40_000, steps=0)[1])
    gradient, hessian = jax.grad(probe.loss)(probe.centre), jax.hessian(probe.loss)(probe.centre)
    scale = gradient[1] / -24
    np.testing.assert_allclose(gradient / scale, [-2, -24], atol=0.4)
    np.testing.assert_allclose(hessian / scale, np.diag([2, 8]), atol=0.4)


@pytest.mark.parametrize("method", meta.METHODS)
def test_the_start_moves_to_where_both_tasks_are_near(method):
    inner = meta.Adaptation(Bowls(), 0.3, 0.3, 64)
    trainer = meta.MetaLearning(inner, method, rate=0.2, steps=1, batch=2)
    state = trainer.start({"at": jnp.array([-2.0, 7.0])}, None)
    for iteration in range(100):
        state = trainer.iterate(state, jax.random.key(iteration), iteration / 100)
    assert (np.abs(state.params["at"] - 2) < 1.2).all()

    def loss(state):
        return Bowls().losses(state.params, np.zeros(1, int), None).item()

    assert loss(inner.iterate(state, jax.random.key(0), 0)) < 0.8 * loss(state)
