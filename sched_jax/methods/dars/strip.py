"""One decision of DARS, with its reverse process laid out step by step."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import PRNGKeyArray

from ...learn.episodes import start_with_key
from ...nets import diffusion
from ...ops.lanes import serial
from ...ops.rows import gather
from ...run.comparison import Comparison
from ...runtime.compiler import guarded_jit
from ...runtime.devices import on_cpu
from ...scenario.presets import Scenario
from ...sim.core import Episode, Sim
from . import network
from .policy import Dars
from .projection import NUM_TERMS

_JOBS = 7  # present, for a decision that is busy and still legible


def denoising_steps(scenario: Scenario, dars: Dars, seed: int) -> pd.DataFrame:
    """Tabulates one decision by step, job and node: the affinity, and the GPUs it would give."""
    checked = Comparison(scenario, {"dars": dars}, seed=seed)
    source = checked.workload.source
    lay_out = guarded_jit(partial(_lay_out, Sim(checked.world, source, source.num_jobs)))
    with serial() if on_cpu() else nullcontext():
        count, affinity, gpus = jax.device_get(lay_out(dars, jax.random.key(checked.seed)))
    affinity, gpus = affinity[:, :count], gpus[:, :count]
    step, job, node = np.indices(gpus.shape).reshape(3, -1)
    rack = np.asarray(checked.world.cluster.rack)[node]
    labels = {"step": step, "job": job, "node": node, "rack": rack}
    return pd.DataFrame(labels | {"affinity": affinity.ravel(), "gpus": gpus.ravel()})


def _lay_out(sim: Sim, dars: Dars, key: PRNGKeyArray) -> tuple[Array, ...]:
    jobs_key, policy_key, key = jax.random.split(key, 3)
    jobs = sim.source.draw(jobs_key, jnp.int32(0))
    num_jobs = len(jobs.duration)

    def is_quiet(episode: Episode) -> Array:
        arrived, ended = episode.state.arrived, episode.state.ended
        return (arrived - ended < _JOBS) & (arrived < num_jobs) & ~episode.done

    episode = start_with_key(sim, dars, jobs, policy_key)
    episode = jax.lax.while_loop(is_quiet, partial(sim.step, dars), episode)
    seen = sim.observe(episode)
    memory, view, standing = dars.look(episode.state.memory, seen, key)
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
