"""Every step of training lowers for CUDA and TPU. test_contract.py does so for the policies."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerators import check_for_accelerators, lowered

import sched_jax as sj
from sched_jax.learn import episodes
from sched_jax.methods.meta import prior_fit, samples

KEY = jax.random.key(0)


@pytest.mark.slow
def test_a_step_of_dars_over_many_seeds():
    scenario, dars = sj.make_scenario(workload={"jobs": 16}), sj.make_policy("dars", samples=1)
    recipe = {"method": "actor_critic", "window": 8, "batch": 4}
    trainer = sj.make_trainer(dars, scenario, recipe, batching="vmap")
    step = jax.vmap(lambda key: trainer.step(trainer.init(dars.params, key), key))
    check_for_accelerators(lowered(step, jax.random.split(KEY)))


@pytest.mark.slow
def test_training_a_placer(monkeypatch):
    """Its episodes are lowered in place of being run, and answer with ones."""
    recorders = []

    def run(self, plans, recorder=None):
        simulate = jax.jit(partial(episodes.run_plans, recorder=recorder))
        arguments = (self.sim, self.in_variants(jax.device_get(plans)))
        like = simulate.eval_shape(*arguments)
        check_for_accelerators(lowered(simulate, *arguments))
        recorders.append(type(recorder).__name__)
        ones = jax.tree.map(lambda array: np.ones(array.shape, array.dtype), like)
        return ones if recorder else ones.replace(fault=0 * ones.fault)

    monkeypatch.setattr(episodes.Episodes, "run", run)
    sj.adapt(sj.make_scenario("interference", workload={"jobs": 32}), samples=8, steps=1)
    assert recorders == ["SampleRecorder", "NoneType"]

    types = prior_fit.known_types()
    blank = samples.Samples.empty(8, types)
    check_for_accelerators(lowered(partial(samples.fit_ensemble, types=types), blank, KEY))
    blank = samples.Samples.empty(8, ("",) * (len(prior_fit.flat_prior(types).mean) - 1))
    check_for_accelerators(lowered(prior_fit.fit_prior, episodes.stacked(blank, 2), KEY, 2))


def test_a_product_at_the_default_precision_is_noticed():
    with pytest.raises(AssertionError):
        check_for_accelerators(lowered(jnp.dot, jnp.ones(3), jnp.ones((3, 3))))
