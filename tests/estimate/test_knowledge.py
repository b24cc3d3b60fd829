"""Under `knowledge=online` a policy sees only what could have been observed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matrix import JOBS, steps_of

import sched_jax as sj
from sched_jax.estimate.convergence import fit_curve
from sched_jax.scenario.simulator import build
from sched_jax.sim.runner import Runner
from sched_jax.workload.curves import MAX_EPOCHS, NOISE, draw_curve

CHANGED = 5
CHUNK, SEED = np.zeros(1, np.int32), np.uint32(0)


class Watched(sj.Policy):
    """Remembers all that the policy saw, and what it decided."""

    inner: sj.Policy

    def services(self):
        return self.inner.services()

    def init(self, observation):
        return self.inner.init(observation), observation, observation.gpu_job

    def decide(self, memory, observation, key):
        memory, decision = self.inner.decide(memory[0], observation, key)
        return (memory, observation, decision.gpu_job), decision


def setting(name, **changes):
    world, workload = build(sj.make_scenario(name, workload={"jobs": JOBS}, load=1.0, **changes))
    return world, Runner(world, workload.source, SEED).draw(CHUNK)


def history(world, policy, jobs):
    run = Runner(world, None, SEED, vectorised=False)
    return steps_of(run, Watched(sj.make_policy(policy)), jobs, CHUNK)


def first_difference(one, other):
    """The two states at the first decision at which anything seen or decided differs."""
    for a, b in zip(one, other, strict=False):
        pairs = zip(*(jax.tree.leaves(state.memory[1:]) for state in (a, b)), strict=True)
        if not all(np.array_equal(x, y) for x, y in pairs):
            return a.memory[1], b.memory[1]
    raise AssertionError("the change had no effect at all")


def changed(values, factor):
    return values.at[0, CHANGED].multiply(factor)


def progress(seen):
    return seen.progress[seen.present & (seen.arrival_rank == CHANGED)].sum()


def lengthened(jobs):
    request = jobs.request.replace(target=changed(jobs.request.target, 3))
    return jobs.replace(duration=changed(jobs.duration, 3), request=request)


def test_a_duration_stays_hidden_until_the_job_ends():
    world, jobs = setting("pollux", knowledge="online")
    short, long = (history(world, "srtf", table) for table in (jobs, lengthened(jobs)))
    ends = short[-1].end.high[CHANGED]
    assert ends > jobs.submit.high[0, CHANGED + 1]
    assert first_difference(short, long)[0].now == ends


def test_the_oracle_shows_it_on_arrival():
    world, jobs = setting("pollux")
    histories = (history(world, "srtf", table) for table in (jobs, lengthened(jobs)))
    assert first_difference(*histories)[0].now == jobs.submit.high[0, CHANGED]


@pytest.mark.parametrize(("name", "policy"), [("genai", "srtf"), ("parameter_server", "optimus")])
def test_a_loss_curve_stays_hidden_until_its_losses_are_seen(name, policy):
    world, jobs = setting(name)
    curve = jobs.curve.replace(rate=changed(jobs.curve.rate, 0.5))
    duration = jobs.duration.at[0, CHANGED].set((jobs.epoch * curve.epochs)[0, CHANGED])
    one, other = history(world, policy, jobs), jobs.replace(curve=curve, duration=duration)
    seen, _ = first_difference(one, history(world, policy, other))
    assert progress(seen) >= 3 * jobs.epoch[0, CHANGED]


@functools.cache
def estimation_errors(**estimator):
    """Of remaining work late in a job's life, and of speeds, as absolute log ratios."""
    world, jobs = setting("genai", estimator=estimator)
    sizes, speeds = [], []
    for state in history(world, "srtf", jobs):
        seen, slots = state.memory[1], state.slots
        same = seen.present & slots.present & (seen.arrival_rank == slots.facts.index)
        late = same & (seen.progress > 0.5 * slots.facts.duration)
        total = (seen.progress + seen.remaining)[late]
        sizes += list(np.abs(np.log(total / slots.facts.duration[late])))
        speeds += list(np.abs(np.log(seen.scaling / slots.facts.scaling))[same].ravel())
    return np.median(sizes), np.median(speeds)


def test_the_estimates_are_good_and_each_knob_spoils_its_own():
    size, speed = estimation_errors()
    assert size < 0.05 and speed < 0.15
    assert estimation_errors(size_error=1.0)[0] > 2 * size
    assert estimation_errors(loss_fit=False)[0] > 2 * size
    assert estimation_errors(speed_error=0.5)[1] > 2 * speed
    assert estimation_errors(speed_fit=False)[1] > 2 * speed


def test_the_loss_fit_improves_with_progress():
    uniform = jax.random.uniform(jax.random.key(0), (2, 200))
    curves = draw_curve(*uniform)
    assert curves.epochs.max() < MAX_EPOCHS
    losses = curves.loss(jnp.arange(MAX_EPOCHS)[:, None]).T
    losses += NOISE * jax.random.normal(jax.random.key(1), losses.shape)

    def error(share):
        points = jnp.maximum(share * curves.epochs, 3).astype(int) + 1
        return jnp.median(abs(jax.vmap(fit_curve)(losses, points).epochs / curves.epochs - 1))

    assert error(0.9) < min(error(0.2), 0.04) and error(0.2) < 0.25
