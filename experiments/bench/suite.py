"""The benchmark: its keys, and its parts in order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from sched_jax.errors import InputError, as_tuple, check_choice, check_count, check_flag
from sched_jax.io.folders import check_new, claimed, staged
from sched_jax.registry import POLICIES
from sched_jax.report.scaling import plot_scaling
from sched_jax.report.table import grid
from sched_jax.run.comparison import MAX_REPLICAS, Comparison
from sched_jax.scenario.building import make_scenario
from sched_jax.scenario.provenance import versions

from . import accelerator, interfaces, scale
from .agreement import check_agreement
from .effects import measure_effects
from .fleet import measure_fleet
from .peers import Case, find_cases, measure_peers
from .reading import measure_reading
from .startup import measure_startup
from .timing import one_core, time_comparison

_DEFAULT_PARTS = ("peers", "policies", "scaling", "cores", "memory", "startup", "reading")
_SHORT_PARTS = _DEFAULT_PARTS[:2]
_DEVICE_PARTS = ("accelerator", "agreement")  # they run only when they are named
PARTS = (*_DEFAULT_PARTS, "fleet", "effects", "interfaces", *_DEVICE_PARTS)
_REPLICAS = 256
_DEVICE_POLICIES = ("srtf", "optimus", "waterfill", "dars")
_EFFECTS_POLICIES = ("srtf", "slurm")
_PEERS_CASE, _OWN_CASE = "workload6", "own"


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """A run of the benchmark. Its fields are the keys that conf/bench.yaml explains."""

    data: str | None = "../shared"
    replicas: int | None = None
    peer: str | None = None
    case: str | None = None
    own: Mapping[str, Any] | None = None
    policies: Sequence[str] | None = None
    scale: bool = True
    parts: Sequence[str] | None = None
    out: str | None = None
    overwrite: bool = False

    def run(self) -> Iterator[str]:
        """Checks the keys, and then yields each part's text as it is measured."""
        with nullcontext() if self.out is None else claimed(self._plot):
            yield from self._measured()

    def _measured(self) -> Iterator[str]:
        replicas, batch = self._replicas(_REPLICAS), self._replicas(accelerator.REPLICAS)
        parts, cases, policies = self._parts(), self._cases(), self._policies(list(POLICIES))
        on_device = self._policies(_DEVICE_POLICIES)
        if not on_device and set(parts) & set(_DEVICE_PARTS):
            raise InputError("policies is empty")
        if "accelerator" in parts:
            accelerator.check_available()
        if self.out is not None:
            check_new(self._plot, overwrite=check_flag("overwrite", self.overwrite))
        about = f"{jax.local_devices()[0].device_kind}, jax {versions()['jax']}"
        if set(parts) <= set(_DEVICE_PARTS):
            yield f"On {about}"
        else:
            yield f"At a batch of {replicas:,}, on one core unless it says otherwise ({about})"
        peer_case = _OWN_CASE if self.own else self.case or _PEERS_CASE
        on_one_core: dict[str, Callable[[], list[str]]] = {
            "peers": lambda: measure_peers(cases, replicas, self.peer, peer_case),
            "policies": lambda: _decision_costs(policies, replicas),
            "scaling": lambda: self._scaling(replicas, policies if parts == ["scaling"] else []),
            "startup": measure_startup,
            "reading": measure_reading,
            "fleet": measure_fleet,
            "interfaces": lambda: interfaces.measure_interfaces(
                self._policies(interfaces.POLICIES)
            ),
            "effects": lambda: measure_effects(self._policies(_EFFECTS_POLICIES), replicas),
        }
        on_all_cores = {
            "cores": lambda: scale.measure_cores(replicas),
            "memory": lambda: scale.measure_memory(replicas),
            "accelerator": lambda: accelerator.accelerator_speeds(on_device, batch),
            "agreement": lambda: check_agreement(on_device, replicas),
        }
        for part in parts:
            if part in on_all_cores:
                lines = on_all_cores[part]()
            else:
                with one_core():
                    lines = on_one_core[part]()
            yield "\n".join(["", *lines])

    @property
    def _plot(self) -> Path:
        return Path(str(self.out)).expanduser() / "scaling.png"

    def _replicas(self, default: int) -> int:
        count = default if self.replicas is None else self.replicas
        return check_count("replicas", count, 1, MAX_REPLICAS)

    def _parts(self) -> list[str]:
        parts = list(_DEFAULT_PARTS if check_flag("scale", self.scale) else _SHORT_PARTS)
        if self.parts is not None:
            parts = [str(part) for part in as_tuple(self.parts)]
        elif self.case or self.own:
            parts = ["peers"]
        for part in parts:
            check_choice("part", part, PARTS)
        if self.out is not None and "scaling" not in parts:
            raise InputError("out= is for the plot of parts=[scaling]")
        return parts

    def _policies(self, default: Sequence[str]) -> list[str]:
        names = as_tuple(default if self.policies is None else self.policies)
        for name in names:
            check_choice("policy", name, POLICIES)
        return list(dict.fromkeys(map(str, names)))

    def _cases(self) -> dict[str, Case]:
        if self.own:
            return {_OWN_CASE: _own_case(self.own)}
        cases = find_cases(Path(str(self.data)).expanduser(), self.case)
        if self.peer is not None and (self.case or _PEERS_CASE) not in cases:
            raise InputError("peer= needs data=FOLDER with the trace of its case, or own.trace=")
        return cases

    def _scaling(self, replicas: int, policies: list[str]) -> list[str]:
        table = scale.scaling(replicas, policies)
        if self.out is not None:
            with staged(self._plot.parent, marker=self._plot.name) as scratch:
                plot_scaling(table).savefig(scratch / self._plot.name, dpi=110)
                table.to_csv(scratch / "scaling.csv", index=False)
        return scale.scaling_lines(table)


def _own_case(keys: object) -> Case:
    if not isinstance(keys, Mapping):
        raise InputError(f"own takes keys, such as own.trace=FILE, not {keys!r}")
    for key in keys:
        check_choice("own key", key, ("policy", "scenario", "trace", "load", "cluster", "physics"))
    scenario = {"name" if key == "scenario" else key: value for key, value in keys.items()}
    case = Case(scenario.pop("policy", "srtf"), scenario)
    Comparison(make_scenario(**scenario), [case.policy], replicas=1)  # refuses bad values now
    return case


def _decision_costs(names: list[str], replicas: int) -> list[str]:
    timings = {
        name: time_comparison(Comparison("pollux", [name], replicas=replicas))
        for name in dict.fromkeys(["optimus", *names] if names else [])
    }
    rows = [
        [
            name,
            f"{timing.seconds * 1e3:.2f}",
            f"{1 / timing.seconds_per_decision:,.0f}",
            f"{timing.seconds_per_decision / timings['optimus'].seconds_per_decision:.2f}x",
        ]
        for name, timing in timings.items()
    ]
    header = ["scenario=pollux", "ms", "decisions/s", "a decision's cost against optimus"]
    return [grid(header, rows)] if rows else []
