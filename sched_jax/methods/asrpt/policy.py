"""A-SRPT (Luo et al., 2025): SRPT on one virtual machine sets the order for the real cluster."""

from dataclasses import KW_ONLY
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from ...backend.pytree import PyTreeNode
from ...backend.rows import first_best, get_row, set_row
from ...placement.holdings import take_idle
from ...placement.limits import Limits
from ...policies.base import knob, mapper_knob
from ...sim.interface import Decision, Observation, Policy, Services
from ...sim.state import INSTANT
from ...workload.mapping import best_seconds, draw_gpus, iteration_seconds
from ...workload.pipeline import MAX_STAGES, Pipeline, Wiring

_VIRTUAL = -1  # in place of a ticket: the job has not ended on the virtual machine


class Machine(PyTreeNode):
    """The virtual machine, which has the whole cluster's speed and preempts for free."""

    left: Float[Array, " slots"]
    ticket: Int[Array, " slots"]  # the order in which jobs ended here
    issued: Int[Array, ""]
    # The job in service, and its age at the last decision: ages are finer than the clock.
    serving: Int[Array, ""]
    age_then: Float[Array, ""]

    @staticmethod
    def empty(num_slots: int) -> "Machine":
        zeros = jnp.zeros(num_slots, jnp.int32)
        return Machine(jnp.float32(zeros), zeros, jnp.int32(0), jnp.int32(-1), jnp.float32(0))

    def catch_up(self, observation: Observation, sizes: Float[Array, " slots"]) -> "Machine":
        age = get_row(observation.age, self.serving)
        elapsed = jnp.where(self.serving >= 0, age - self.age_then, 0)
        slack = INSTANT + 3e-7 * jnp.where(self.serving >= 0, age, 0)
        is_new = observation.present & observation.is_new
        ran = self._run(observation, observation.present & ~is_new, elapsed, slack)
        joined = ran.replace(
            left=jnp.where(is_new, sizes, ran.left), ticket=jnp.where(is_new, _VIRTUAL, ran.ticket)
        )
        machine = joined._run(observation, observation.present, jnp.float32(0), slack)
        slot = machine._shortest(observation, observation.present)
        serving = jnp.where(slot < observation.num_slots, slot, -1)
        return machine.replace(serving=serving, age_then=get_row(observation.age, slot))

    def _shortest(self, observation: Observation, among: Bool[Array, " slots"]) -> Int[Array, ""]:
        here = among & (self.ticket == _VIRTUAL)
        return first_best(here, -self.left, -observation.arrival_rank)

    def _run(
        self, observation: Observation, among: Array, seconds: Array, slack: Array
    ) -> "Machine":
        Carry = tuple[Machine, Array, Array]

        def ends(carry: Carry) -> Array:
            machine, slot, seconds = carry
            return (slot < len(among)) & (get_row(machine.left, slot) <= seconds + slack)

        def end(carry: Carry) -> Carry:
            machine, slot, seconds = carry
            ended = machine.replace(
                ticket=set_row(machine.ticket, slot, machine.issued), issued=machine.issued + 1
            )
            rest = jnp.maximum(seconds - get_row(machine.left, slot), 0)
            return ended, ended._shortest(observation, among), rest

        start: Carry = (self, self._shortest(observation, among), seconds)
        machine, slot, seconds = lax.while_loop(ends, end, start)
        served = (jnp.arange(len(among)) == slot) * seconds
        return machine.replace(left=machine.left - served)

    @property
    def next_end(self) -> Float[Array, ""]:
        return jnp.where(self.serving >= 0, get_row(self.left, self.serving), jnp.inf)


class Delays(PyTreeNode):
    """The waits of the communication-heavy jobs that have refused a placement."""

    refused: Float[Array, " slots"]  # its iteration time; 0 if there has been none
    until: Float[Array, " slots"]  # the age at which the job takes any


class Asrpt(Policy):
    _: KW_ONLY
    # A job is communication-heavy if spreading can slow it this many times, and then it takes a
    # placement at once only if that slows it less.
    threshold: float = knob(1.5, 1.0, 1.1, 1.25, 1.5, 2.0, 3.0, low=1)
    patience: float = knob(1.0, 0.0, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)  # times its virtual size
    blocking: bool = knob(True, True, False)  # whether a delayed job holds up those behind it
    mapper: str = mapper_knob()
    waits_for_room: ClassVar[bool] = True  # a job that does not fit holds up those behind it

    def services(self) -> Services:
        return Services(mapper=self.mapper)

    def init(self, observation: Observation) -> tuple[Machine, Delays]:
        zeros = jnp.zeros(observation.num_slots, jnp.float32)
        return Machine.empty(observation.num_slots), Delays(zeros, zeros)

    def head(
        self, observation: Observation, machine: Machine, queued: Array, free: Array
    ) -> Int[Array, ""]:
        """Finds the job that must start next: the first to have ended on the virtual machine."""
        return first_best(queued & (machine.ticket != _VIRTUAL), -machine.ticket)

    def decide(
        self, memory: tuple[Machine, Delays], observation: Observation, key: PRNGKeyArray
    ) -> tuple[tuple[Machine, Delays], Decision]:
        machine, delays = memory
        cluster, wanted, stages = observation.cluster, observation.request.gpus, observation.stages
        sizes = observation.remaining * wanted / cluster.num_gpus
        machine = machine.catch_up(observation, sizes)
        delays = delays.replace(refused=jnp.where(observation.is_new, 0, delays.refused))
        wiring = Wiring.of(cluster, False) if stages is None else stages.wiring
        Carry = tuple[Array, Array, Array, Delays, Array]

        def head(carry: Carry) -> Array:
            return self.head(observation, machine, queued=carry[2], free=carry[1].sum())

        def head_fits(carry: Carry) -> Array:
            slot = head(carry)
            # A job that does not fit on its own nodes needs a turn, to close just those.
            needed = get_row(wanted, slot) if observation.request.nodes is None else 1
            return (slot < len(wanted)) & (needed <= carry[1].sum())

        def try_head(carry: Carry) -> Carry:
            gpu_job, free, queued, delays, wake_after = carry
            slot = head(carry)
            pipeline = _as_pipeline(observation, slot, wiring)
            gpus, size, age, delay = get_row((wanted, sizes, observation.age, delays), slot)
            bearable = self.threshold * pipeline.best_seconds * (1 + 1e-5)
            is_heavy = pipeline.worst_seconds(wiring) >= self.threshold * pipeline.best_seconds
            is_heavy &= gpus > 1
            if (nodes := observation.request.nodes) is None:
                offers = draw_gpus(free, gpus, is_heavy)
            else:
                limits, order = Limits.of(observation, slot), jnp.where(is_heavy, free, -free)
                fits = limits.fits(free, gpus) & (jnp.sum(gpu_job >= 0) + gpus <= cluster.num_gpus)
                offers = limits.draw(free, gpus * fits, lambda _: (order,))
                is_heavy &= fits
            seconds = lax.cond(
                is_heavy,
                lambda: iteration_seconds(pipeline, offers, wiring, self.mapper),
                lambda: jnp.float32(0),
            )
            is_first = delay.refused == 0
            until = jnp.where(is_first, age + self.patience * size, delay.until)
            starts = (seconds <= bearable) | (seconds < delay.refused * (1 - 1e-5))
            starts |= until - age <= INSTANT + 3e-7 * age
            offers *= starts
            gpu_job = take_idle(gpu_job, cluster.has_gpu, offers, slot)
            if nodes is None:
                free, queued = (
                    free - offers,
                    set_row(queued, slot, False) & (starts | ~self.blocking),
                )
            else:
                blocks = jnp.where(fits, ~starts & self.blocking, self.waits_for_room)
                free = jnp.where(blocks & limits.of_use(gpus), 0, free - limits.claimed(offers))
                is_lost = ~fits & limits.is_like(nodes) & (wanted >= gpus)
                queued = set_row(queued & ~is_lost, slot, False)
            return (
                gpu_job,
                free,
                queued,
                set_row(delays, slot, Delays(jnp.where(is_first, seconds, delay.refused), until)),
                jnp.where(starts, wake_after, jnp.minimum(wake_after, until - age)),
            )

        queued = observation.present & (observation.gpus == 0)
        start = (observation.gpu_job, observation.free_gpus, queued, delays, machine.next_end)
        gpu_job, _, _, delays, wake_after = lax.while_loop(head_fits, try_head, start)
        return (machine, delays), Decision(gpu_job, wake_after=wake_after)


class WorkConserving(Asrpt):
    """Our variant, in which the virtual machine orders the jobs but holds none back.

    Of the jobs that fit, those that have ended there start first, and then those nearest their end.
    """

    patience: float = knob(0.0, 0.0, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
    blocking: bool = knob(False)
    waits_for_room: ClassVar[bool] = False

    def head(
        self, observation: Observation, machine: Machine, queued: Array, free: Array
    ) -> Int[Array, ""]:
        fits, is_virtual = queued & (observation.request.gpus <= free), machine.ticket == _VIRTUAL
        left = jnp.where(is_virtual, machine.left, -1)
        return first_best(fits, -left, -machine.ticket, -observation.arrival_rank)


def _as_pipeline(observation: Observation, slot: Int[Array, ""], wiring: Wiring) -> Pipeline:
    """Gives a job as a pipeline. A ring becomes one stage, with iterations of one second."""
    if observation.stages is not None:
        return get_row(observation.stages.pipeline, slot)
    gpus, traffic = get_row((observation.request.gpus, observation.traffic), slot)
    first, one = jnp.arange(MAX_STAGES) == 0, jnp.float32(1)
    ring = Pipeline(first * gpus, first * one, 0 * first * one, first * traffic, one[None], one)
    return ring.replace(best_seconds=best_seconds(ring, wiring))
