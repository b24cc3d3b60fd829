"""Runs an iteration of training from the host."""

from dataclasses import dataclass

import jax
from jaxtyping import PRNGKeyArray

from ..backend.compiler import guarded_jit
from .episodes import Episodes
from .optimiser import TrainState
from .trainer import Trainer, totals_of
from .unfinished import check_faults


@dataclass
class Driver:
    """Runs a `Trainer` as suits the hardware: whole on one accelerator, or else in parts."""

    trainer: Trainer
    episodes: Episodes

    def __post_init__(self) -> None:
        self._plan, self._update = guarded_jit(self.trainer.plan), guarded_jit(self.trainer.update)
        self._step = guarded_jit(self.trainer.step_with_totals)

    def iterate(self, state: TrainState, key: PRNGKeyArray, done: float) -> TrainState:
        """Runs one iteration. `done` is the share of the run that lies behind."""
        if self.episodes.vectorised and jax.device_count() == 1 and not self.episodes.variants:
            state, totals = self._step(state, key, done)
        else:
            played = self.episodes.run(self._plan(state, key), self.trainer.recorder)
            state, totals = self._update(state, played, key, done), totals_of(played)
        check_faults(totals)
        return state
