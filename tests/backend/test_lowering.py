"""Every step of training lowers for CUDA and TPU. test_contract.py does so for the policies."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerators import check_for_accelerators, lowered
from jax.flatten_util import ravel_pytree

import sched_jax as sj
from sched_jax.learn import episodes, evolve
from sched_jax.learn import maml as meta
from sched_jax.learn.task import TrainState
from sched_jax.methods.dars.terms.clone import clone
from sched_jax.methods.dars.terms.task import Mix, Scheduling
from sched_jax.methods.dars.terms.training import Recipe
from sched_jax.methods.meta import samples
from sched_jax.methods.meta.checkpoints import allocator_of
from sched_jax.methods.meta.exploring import Explorer
from sched_jax.methods.meta.loop import Loop
from sched_jax.methods.meta.recipe import Recipe as PlacerRecipe

KEY = jax.random.key(0)


@pytest.fixture
def rollouts(monkeypatch):
    """Lowers the episodes in place of running them, and answers with ones."""
    lowered_ones = []

    def in_chunks(self, program, plans):
        simulate, arguments = jax.jit(partial(episodes.run_plans, program)), (self.sim, plans)
        like = simulate.eval_shape(*arguments)
        check_for_accelerators(lowered(simulate, *arguments))
        lowered_ones.append(getattr(program, "__name__", "record"))
        return jax.tree.map(lambda array: np.ones(array.shape, array.dtype), like)

    monkeypatch.setattr(episodes.Episodes, "run", in_chunks)
    return lowered_ones


@pytest.mark.slow
def test_training_dars(rollouts):
    scenario = sj.make_scenario(workload={"jobs": 16}, cluster={"nodes": 8})
    dars, rule = (sj.make_policy(name, "pollux") for name in ("dars", "waterfill"))
    played = episodes.Episodes(sj.make_sim(scenario, window=16, batching="vmap"))
    task = Scheduling(played, dars, rule, Mix(0, 0.0, (1, 1)), seed=1)
    task.demonstrate(2)
    experience = task.collect(dars.params, KEY, 2)
    assert rollouts == ["record"] * 2

    cloning = partial(clone, task, key=KEY, updates=2, diffusion=True)
    check_for_accelerators(lowered(cloning, dars.params, experience))
    for method in ("actor_critic", "ppo", "sac"):
        sampler = "ddim" if method == "actor_critic" else "gaussian"
        task.dars = dars.replace(sampler=sampler)
        trainer = Recipe.of({"method": method}).trainer(task)
        learner = jax.eval_shape(trainer.start, dars.params, KEY)
        check_for_accelerators(lowered(trainer._learn, learner, experience, KEY, jnp.float32(1)))

    def evolution(params, losses):
        noise, pairs = evolve.perturb(params, KEY, 0.1, 2)
        return pairs, evolve.update(TrainState.of(params), noise, losses, 0.1)

    check_for_accelerators(lowered(evolution, dars.params, jnp.ones((2, 2))))


@pytest.mark.slow
def test_training_a_placer(rollouts):
    scenario = sj.make_scenario("interference", workload={"jobs": 32})
    loop = Loop.of(scenario, allocator_of("meta", scenario, {}), PlacerRecipe(samples=8), 0)
    params, found = sj.make_policy("meta").placer.params, loop.nothing_found(KEY)
    explorer = Explorer(loop.allocator.replace(placer=loop.placer(params, found)), 1.0, 0.0)
    loop.real.measure(explorer, loop.own_task.demands[0], 1, KEY)
    loop.own_task.models = jax.device_get([loop.model(found)])
    flat, adaptation = ravel_pytree(params)[0], loop.recipe.adaptation(loop.own_task)
    probe = adaptation.probe(params, flat[None], np.zeros(1, int), KEY)
    assert rollouts == ["record", "play"]

    refit = partial(samples.refit, types=loop.types)
    check_for_accelerators(lowered(refit, found.ensemble, found.samples, KEY))
    check_for_accelerators(lowered(meta._step_each, probe, 0.1))
    for second_order in (False, True):
        gradient = partial(meta.meta_gradient, rate=0.1, second_order=second_order)
        check_for_accelerators(lowered(gradient, flat, [probe], probe))


def test_a_product_at_the_default_precision_is_noticed():
    with pytest.raises(AssertionError):
        check_for_accelerators(lowered(jnp.dot, jnp.ones(3), jnp.ones((3, 3))))
