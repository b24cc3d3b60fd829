"""The `energy.` keys, and the power of each model on each type of GPU."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from ..errors import InputError, check_choice, check_flag, check_number
from ..sim.effects.base import Effect
from ..sim.effects.energy import Energy
from ..workload.catalog import shipped

# The makers' rated power, for the types of GPU that Zeus did not measure.
_RATED_WATTS = {"t4": 70, "rtx2080ti": 250, "a100": 400, "h100": 700}
_MOST_WATTS = 2000


@dataclass(frozen=True, kw_only=True)
class EnergySpec:
    measure: bool = False  # any other key turns it on too
    watts: Mapping[str, float] | None = None  # of a busy GPU, by type, for every model
    idle_share: float = 0.2  # assumed: an idle GPU's power, over a busy one's under a typical model

    def effects(
        self, models: Sequence[str], gpu_types: Sequence[str], notes: list[str]
    ) -> dict[str, Effect]:
        if not check_flag("energy.measure", self.measure) and self == EnergySpec():
            return {}
        idle_share = check_number("energy.idle_share", self.idle_share, 0, 1)
        given, measured = self._given(gpu_types), shipped()["power"]
        assumed = [kind for kind in gpu_types if kind not in measured and kind not in given]
        if lacking := [kind for kind in assumed if kind not in _RATED_WATTS]:
            raise InputError(
                f"the power of {lacking[0]} is not known; give energy.watts.{lacking[0]}"
            )

        def watts(model: str, kind: str) -> float:
            if kind in given:
                return given[kind]
            if kind in measured:
                return float(measured[kind].get(model, measured[kind]["mean"]))
            shares = (watts(model, other) / measured[other]["rated"] for other in measured)
            return _RATED_WATTS[kind] * statistics.fmean(shares)

        busy = np.array([[watts(model, kind) for kind in gpu_types] for model in models or [""]])
        idle = idle_share * np.array([watts("", kind) for kind in gpu_types])
        also = f", and so is all power on {', '.join(assumed)}" * bool(assumed)
        notes.append(f"Energy is that of the GPUs alone. Their idle power is assumed{also}.")
        return {"energy.gpus": Energy(*(jax.device_put(np.int32(w.round())) for w in (busy, idle)))}

    def _given(self, gpu_types: Sequence[str]) -> dict[str, float]:
        if not isinstance(self.watts, Mapping | None):
            raise InputError("write a power as energy.watts.TYPE=WATTS")
        for kind in self.watts or {}:
            check_choice("GPU type under energy.watts", kind, gpu_types)
        given = (self.watts or {}).items()
        return {kind: check_number(f"energy.watts.{kind}", w, 0, _MOST_WATTS) for kind, w in given}
