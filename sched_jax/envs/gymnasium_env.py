"""Many clusters behind Gymnasium's vector interface."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ..backend.compiler import Compiler
from ..backend.lanes import select
from ..backend.packing import Packed, pack, unpack
from ..errors import InputError, as_tuple, check_count
from .environment import Env

Seed = int | Sequence[int | None] | None
_MAX_SEED = 2**64 - 1


def _reset(env: Env, seeds: jax.Array) -> Any:
    def reset(words: jax.Array) -> Any:
        episode, seen = env.reset(functools.reduce(jax.random.fold_in, words, jax.random.key(0)))
        return pack(episode), env.features(seen)

    return jax.vmap(reset)(seeds)


def _step(env: Env, episodes: Packed, actions: jax.Array) -> Any:
    """Takes the episodes packed, since each array would cost the host time at every call."""

    def step(packed: Packed, action: jax.Array) -> Any:
        episode, seen, *outcome = env.step(unpack(packed), action)
        return pack(episode), env.features(seen), *outcome

    return jax.vmap(env.by_replica(step))(episodes, actions)


@jax.jit
def _replace(over: jax.Array, fresh: Any, stepped: Any) -> Any:
    return jax.vmap(select)(over, fresh, stepped)


class ClusterVectorEnv(VectorEnv[np.ndarray, np.ndarray, np.ndarray]):
    """Many clusters, each with a stream of episodes that follows from its own seed.

    A cluster whose episode is over is reset at the next step, whose action it ignores.
    """

    def __init__(self, env: Env, num_envs: int) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs, self._env, self._compiler = num_envs, jax.device_put(env), Compiler()
        self._stepper: Any = None
        shape = jax.eval_shape(_reset, env, np.zeros((1, 3), np.uint32))[1].shape[1:]
        self.single_observation_space = Box(0, np.inf, shape, np.float32)
        self.single_action_space = Box(-1, 1, (env.window,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._episodes: Any = None
        self._features: Any = None
        self._over = np.zeros(num_envs, bool)
        self._seeds = self.np_random.integers(_MAX_SEED, size=num_envs, dtype=np.uint64)
        self._episodes_begun = np.zeros(num_envs, np.uint64)

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Starts a new episode in every cluster, or in those of `options["reset_mask"]`.

        `seed` lists a seed for each cluster; one number `n` stands for `[n, n + 1, ...]`. A cluster
        whose seed is None goes on to the next episode of its stream.
        """
        seeds, chosen = self._checked_seeds(seed), self._checked_mask(options or {})
        super().reset(seed=seeds.get(0))
        for at, own in seeds.items():
            if chosen[at]:
                self._seeds[at], self._episodes_begun[at] = own, 0
        self._restart(chosen)
        self._over = self._over & ~chosen
        return np.array(self._features), {}

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions = np.asarray(actions, np.float32)
        if self._episodes is None:
            raise InputError("call reset before step")
        if actions.shape != self.action_space.shape or np.isnan(actions).any():
            raise InputError(f"actions must be numbers of the shape {self.action_space.shape}")
        if self._stepper is None:
            self._stepper = self._compiler.prepare(_step, self._env, self._episodes, actions)
        episodes, features, *outcome = self._stepper(self._env, self._episodes, actions)
        reward, terminated, truncated = (np.asarray(array) * ~self._over for array in outcome)
        self._episodes, self._features = episodes, features
        if self._over.any():
            self._restart(self._over)
        self._over = terminated | truncated
        return np.array(self._features), reward, terminated, truncated, {}

    def _restart(self, chosen: np.ndarray) -> None:
        words = np.stack([*np.divmod(self._seeds, 2**32), self._episodes_begun], 1)
        fresh = self._compiler.call(_reset, self._env, words.astype(np.uint32))
        if not chosen.all():
            fresh = _replace(chosen, fresh, (self._episodes, self._features))
        self._episodes, self._features = fresh
        self._episodes_begun += chosen

    def _checked_seeds(self, seed: Seed) -> dict[int, int]:
        """Gives the new seeds, by cluster."""
        if seed is None:
            return {}
        if np.ndim(seed) == 0:  # type: ignore[arg-type]
            first = check_count("seed", seed, 0, _MAX_SEED)
            return {at: (first + at) % (_MAX_SEED + 1) for at in range(self.num_envs)}
        seeds = as_tuple(list(seed) if isinstance(seed, range) else seed)
        if len(seeds) != self.num_envs:
            raise InputError(f"seed must list {self.num_envs} seeds, not {len(seeds)}")
        return {
            at: check_count("seed", own, 0, _MAX_SEED)
            for at, own in enumerate(seeds)
            if own is not None
        }

    def _checked_mask(self, options: dict[str, Any]) -> np.ndarray:
        mask = np.asarray(options.get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise InputError(f"reset_mask must be {self.num_envs} booleans, at least one True")
        if self._episodes is None and not mask.all():
            raise InputError("reset every cluster once before giving a reset_mask")
        return mask
