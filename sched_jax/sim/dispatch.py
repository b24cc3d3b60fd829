"""Carries out a world's effects. Each loop over them is unrolled while the engine is traced."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from ..backend.lanes import Flag, select, when, while_any
from ..backend.split import Split
from ..errors import InputError
from .decisions import true_observation
from .effects.base import Effect
from .interface import Observation
from .state import INSTANT, EffectState, Fault, Rates, State, World
from .window import evict

MAX_EVENTS_AT_ONCE = 100_000


def _defining(world: World, method: str) -> dict[str, Effect]:
    return {
        name: effect
        for name, effect in world.effects.items()
        if getattr(type(effect), method) is not getattr(Effect, method)
    }


def paces_decisions(world: World) -> bool:
    return any(effect.paces_decisions for effect in world.effects.values())


def start(world: World, state: State, key: PRNGKeyArray) -> State:
    """Gives each effect its memory, and a random key that depends only on its name."""
    seen, states = true_observation(world, state), {}
    for name, effect in world.effects.items():
        first, later = jax.random.split(jax.random.fold_in(key, zlib.crc32(name.encode())))
        memory = jax.tree.map(_as_array, effect.init(seen, first))
        states[name] = EffectState(memory, jnp.int32(0), jax.random.key_data(later))
    return state.replace(
        effects=states,
        may_decide=jnp.array(False) if paces_decisions(world) else None,
        available=jnp.ones_like(world.cluster.has_gpu) if _defining(world, "available") else None,
    )


def _as_array(value: Any) -> Array:
    """Gives a Python number a firm dtype, which a loop's state needs."""
    array = jnp.asarray(value)
    return jnp.asarray(array, array.dtype)


def _checked_memory(name: str, method: str, new: Any, old: Any) -> Any:
    def form(memory: Any) -> Any:
        return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", memory)

    new = jax.tree.map(_as_array, new)
    if form(new) != form(old):
        raise InputError(
            f"effect {name}: {method} must return a memory like that of init, {form(old)}, "
            f"not {form(new)}"
        )
    return new


def _checked_shape(name: str, method: str, value: Any, *shapes: tuple[int, ...]) -> Array:
    if value is None or jnp.shape(value) not in shapes:
        given = None if value is None else jnp.shape(value)
        wanted = " or ".join(map(str, shapes))
        raise InputError(f"effect {name}: {method} must return the shape {wanted}, not {given}")
    return jnp.asarray(value)


def _wait(name: str, effect: Effect, memory: Any, seen: Observation, now: Split) -> Array:
    time = effect.next_event(memory, seen)
    parts = time if isinstance(time, tuple) else (time, 0.0)
    high, low = (jnp.float32(_checked_shape(name, "next_event", part, ())) for part in parts)
    return Split(high, low).since(now)


def time_to_wake(world: World, state: State) -> Float[Array, ""]:
    """Gives the seconds until the next event of an effect, or the policy's own wake-up."""
    soonest = jnp.float32(jnp.inf) if paces_decisions(world) else state.wake_after
    for name, effect in _defining(world, "next_event").items():
        memory, seen = state.effects[name].memory, true_observation(world, state)
        wait = _wait(name, effect, memory, seen, state.now)
        sleeps = jnp.isnan(wait) | (effect.paces_decisions & (state.arrived == state.ended))
        soonest = jnp.minimum(soonest, jnp.where(sleeps, jnp.inf, wait))
    return soonest


def act(world: World, state: State, active: Flag) -> State:
    """Lets the events that are due happen, and takes away the GPUs that are not available."""
    if state.may_decide is not None:
        state = state.replace(may_decide=select(active, jnp.array(False), state.may_decide))
    for name, effect in _defining(world, "next_event").items():
        state = _due_events(world, state, name, effect, active)
    if state.available is None:
        return state
    seen, shape = true_observation(world, state), state.available.shape
    available = jnp.ones(shape, bool)
    for name, effect in _defining(world, "available").items():
        own = effect.available(state.effects[name].memory, seen)
        own = _checked_shape(name, "available", own, shape[:1], shape)
        available &= own.astype(bool).reshape(shape[0], -1)
    available = select(active, available, state.available)
    # A policy that is not asked, because no GPU is left, must not be woken again and again.
    state = state.replace(wake_after=jnp.where(active, jnp.inf, state.wake_after))
    changed = jnp.any(available != state.available)
    return when(
        changed, lambda: after_stops(world, state, evict(state.replace(available=available))), state
    )


def after_stops(world: World, before: State, state: State, *, planned: bool = False) -> State:
    """Takes the work that is lost from the jobs that have been preempted since `before`."""
    for name, effect in _defining(world, "on_stop").items():
        slots, own = state.slots, state.effects[name]
        stopped = (before.slots.gpus > 0) & (slots.gpus == 0)
        memory, lost = effect.on_stop(own.memory, true_observation(world, before), stopped, planned)
        lost = _checked_shape(name, "on_stop", lost, stopped.shape, ())
        lost = jnp.where(stopped & (lost > 0), jnp.minimum(lost, slots.progress), 0)
        own = own.replace(memory=_checked_memory(name, "on_stop", memory, own.memory))
        state = state.replace(
            slots=slots.replace(
                remaining=slots.remaining.plus(lost), progress=slots.progress - lost
            ),
            effects=state.effects | {name: own},
        )
    return state


def _due_events(world: World, state: State, name: str, effect: Effect, active: Flag) -> State:
    seen, before = true_observation(world, state), state.effects[name]
    key = jax.random.wrap_key_data(before.key_data)
    Carry = tuple[Any, Array, Array, Array]  # memory, events, wait, whether one was on time

    def is_due(carry: Carry) -> Bool[Array, ""]:
        _, events, wait, _ = carry
        return active & (wait <= INSTANT) & (events - before.events < MAX_EVENTS_AT_ONCE)

    def happen(carry: Carry, due: Flag) -> Carry:
        old, events, wait, _ = carry
        new = effect.on_event(old, seen, jax.random.fold_in(key, events))
        new = _checked_memory(name, "on_event", new, old)
        after = (new, events + 1, _wait(name, effect, new, seen, state.now), wait >= -INSTANT)
        return select(due, after, carry)

    wait = _wait(name, effect, before.memory, seen, state.now)
    first: Carry = (before.memory, before.events, wait, jnp.array(False))
    memory, events, wait, on_time = while_any(is_due, happen, first)
    state = state.replace(
        effects=state.effects | {name: before.replace(memory=memory, events=events)},
        fault=jnp.where(active & ~(wait > INSTANT), Fault.EVENT_TIME, state.fault),
    )
    if effect.paces_decisions and state.may_decide is not None:
        state = state.replace(may_decide=state.may_decide | on_time)
    if name in _defining(world, "speed_factor"):
        state = state.replace(rates_stale=state.rates_stale | (events > before.events))
    return state


def scaled(world: World, state: State, rates: Rates) -> Rates:
    """Applies each effect's factor to the jobs' speeds and traffic."""
    for name, effect in _defining(world, "speed_factor").items():
        seen = true_observation(world, state.replace(rates=rates))
        factor = effect.speed_factor(state.effects[name].memory, seen)
        factor = _checked_shape(name, "speed_factor", factor, rates.speed.shape, ())
        rates = rates.scaled(jnp.where(seen.gpus > 0, jnp.float32(factor), 1))
    return rates


def accrued(world: World, state: State, seconds: Float[Array, ""]) -> dict[str, EffectState]:
    """Gives the effects' states after the cluster has stayed in `state` for this long."""
    states = dict(state.effects)
    for name, effect in _defining(world, "accrue").items():
        old = states[name].memory
        new = _checked_memory(
            name, "accrue", effect.accrue(old, true_observation(world, state), seconds), old
        )
        # A wider window adds a step of no length, on which no result may depend.
        states[name] = states[name].replace(memory=select(seconds > 0, new, old))
    return states


def metrics(world: World, states: Mapping[str, EffectState]) -> dict[str, Array]:
    """Gives the metrics of all the effects of one replica."""
    found: dict[str, Array] = {}
    for name, effect in _defining(world, "metrics").items():
        own = effect.metrics(states[name].memory)
        if not isinstance(own, Mapping):
            raise InputError(f"effect {name}: metrics must return a dict of numbers by name")
        for key, value in own.items():
            if key in found:
                raise InputError(f"effect {name}: another effect has the metric {key} already")
            found[key] = jnp.float32(_checked_shape(name, f"metrics, for {key},", value, ()))
    return found
