"""One decision of DARS, with its reverse process laid out step by step."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import PRNGKeyArray

from ...comparison import Comparison
from ...nets import diffusion
from ...ops.rows import gather
from ...policies.dars import network
from ...policies.dars.policy import Dars
from ...policies.dars.projection import NUM_TERMS
from ...presets import Scenario
from ...sim import engine
from ...sim.decisions import observe
from ...sim.state import State, World
from ...workload.sources import Source

_JOBS = 7  # present, for a decision that is busy and still legible


def denoising_steps(scenario: Scenario, dars: Dars, seed: int) -> pd.DataFrame:
    """A row for each step, job and node: the affinity, and the GPUs that the sample would give."""
    checked = Comparison(scenario, {"dars": dars}, seed=seed)
    lay_out = jax.jit(partial(_lay_out, checked.world, checked.workload.source))
    count, affinity, gpus = jax.device_get(lay_out(dars, jax.random.key(checked.seed)))
    affinity, gpus = affinity[:, :count], gpus[:, :count]
    step, job, node = np.indices(gpus.shape).reshape(3, -1)
    rack = np.asarray(checked.world.cluster.rack)[node]
    labels = {"step": step, "job": job, "node": node, "rack": rack}
    return pd.DataFrame(labels | {"affinity": affinity.ravel(), "gpus": gpus.ravel()})


def _lay_out(world: World, source: Source, dars: Dars, key: PRNGKeyArray) -> tuple[Array, ...]:
    jobs_key, policy_key, key = jax.random.split(key, 3)
    jobs = source.draw(jobs_key, jnp.int32(0))
    num_jobs = len(jobs.duration)

    def is_quiet(state: State) -> Array:
        is_sound = state.fault == 0
        return (state.arrived - state.ended < _JOBS) & (state.arrived < num_jobs) & is_sound

    state = engine.init(world, dars, jobs, policy_key, num_jobs)
    state = jax.lax.while_loop(is_quiet, partial(engine.step, world, dars, jobs), state)
    seen = observe(world, state.replace(beliefs=world.knowledge.learn(world, state)))
    memory, view, standing = dars.look(state.memory, seen, key)
    noise, denoise = dars.noise_of(memory, view), network.denoiser(dars.params, view)

    def step_on(noisy: Array, step: Array) -> tuple[Array, Array]:
        cleaner = diffusion.reverse_step(denoise, noisy, noise, step, dars.steps)
        return cleaner, cleaner

    def allocation(sample: Array) -> Array:
        gpu_job = dars.carry_out(memory, seen, standing, sample).gpu_job
        held = (gpu_job == jnp.arange(num_jobs)[:, None, None]).sum(axis=2)
        return gather(held, memory.queue.order)

    later = jax.lax.scan(step_on, noise[0], jnp.arange(dars.steps))[1]
    samples = jnp.concatenate([noise[:1], later])
    return view.members.count, samples[:, :, NUM_TERMS:], jax.lax.map(allocation, samples)
