"""The scale of a workload, by which the knobs that have a unit of time or work are set."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

_HOUR = 4096.0  # the power of two at which the policies' defaults hold, in seconds or GPU-seconds
_PAUSE = 30.0  # at which they hold
_LEVELS, _LEVEL_RATIO = 6, 4.0  # of attained service, from that of a typical job upwards


@dataclass(frozen=True)
class Scale:
    """Factors on a policy's defaults. A knob names the one that it `follows`."""

    time: float = 1.0
    service: float = 1.0
    pause: float = 1.0

    @staticmethod
    def of(
        duration: Float[np.ndarray, " jobs"], gpus: Float[np.ndarray, " jobs"], pause: float
    ) -> "Scale":
        """Rounds the jobs' geometric means to powers of two, which tell little about any one."""
        is_known = np.isfinite(duration * gpus) & (duration > 0) & (gpus > 0)
        if not is_known.any():
            return Scale(pause=pause / _PAUSE)
        time, service = (
            2.0 ** np.floor(np.log2(values[is_known]).mean() + 0.5) / _HOUR
            for values in (duration, duration * gpus)
        )
        return Scale(float(time), float(service), pause / _PAUSE)

    @property
    def round(self) -> float:
        """A round is short beside a job, but must stay long beside the pause that it may cause."""
        return max(self.time, self.pause)

    def applied(self, knob: dataclasses.Field[Any], value: Any) -> Any:
        """Turns a value of a knob for the usual scale into one for this scale."""
        if (follows := knob.metadata.get("follows")) is None:
            return value
        scaled = np.clip(np.multiply(value, getattr(self, follows)), *knob.metadata["range"])
        return tuple(scaled.tolist()) if scaled.ndim else float(scaled)

    def knobs_for(self, policy: Any) -> dict[str, Any]:
        """Derives the knobs that have a unit, from a policy that has its defaults."""
        knobs = {}
        for knob in dataclasses.fields(policy):
            if knob.metadata.get("follows") == "service":  # the paper's two suit only its own jobs
                knobs[knob.name] = self.applied(knob, _HOUR * _LEVEL_RATIO ** np.arange(_LEVELS))
            elif knob.metadata.get("follows"):
                knobs[knob.name] = self.applied(knob, knob.default)
        return knobs
