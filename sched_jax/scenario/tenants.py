"""The `tenants.` keys: who owns each job, and how many GPUs each owner is promised."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np
import pandas as pd

from ..cluster.spec import MAX_GPUS
from ..errors import InputError, as_tuple, check_choice, check_count, check_flag, check_number
from ..policies.quotas import Quotas
from ..sim.state import World
from ..workload.custom import Custom
from ..workload.generate import Generator
from ..workload.replay import Replay
from ..workload.sources import Workload
from ..workload.trace import Trace

MAX_TENANTS = 1024
_COLUMNS = ("tenant", "vc", "user")


@dataclass(frozen=True, kw_only=True)
class Tenants:
    by: str | None = None  # the trace's column; by default the first of `_COLUMNS` that it has
    shares: Sequence[float] | None = None  # of generated jobs; by default they are equal
    quotas: int | Sequence[int] | Mapping[str, int] | None = None  # GPUs: for all, or for each
    borrow: bool = True

    def applied(
        self, world: World, workload: Workload, trace: Trace | None
    ) -> tuple[World, Workload]:
        """Gives each job its tenant, and the world its quotas."""
        check_flag("tenants.borrow", self.borrow)
        if self.by is None and self.shares is None and self.quotas is None:
            return world, workload
        workload = self._generated(workload) if trace is None else self._replayed(workload, trace)
        world = world.replace(num_tenants=len(workload.tenants))
        if self.quotas is None:
            return world, workload
        gpus = jax.device_put(np.array(self._gpus(workload.tenants), np.int32))
        return world.replace(quotas=Quotas(gpus, self.borrow)), workload

    def _generated(self, workload: Workload) -> Workload:
        if self.by is not None:
            raise InputError(
                "tenants.by names a column of a trace; for other jobs give tenants.shares"
            )
        quotas = self.quotas if isinstance(self.quotas, Mapping) else as_tuple(self.quotas)
        given = [1] * len(quotas) if self.shares is None else as_tuple(self.shares)
        shares = np.array([check_number("tenants.shares", share, 0) for share in given], np.float32)
        if not (0 < len(shares) <= MAX_TENANTS and shares.sum()):
            raise InputError(f"tenants.shares must give a share for 1 to {MAX_TENANTS:,} tenants")
        is_named = isinstance(quotas, Mapping) and len(quotas) == len(shares)
        names = tuple(map(str, quotas if is_named else range(len(shares))))
        source = workload.source
        assert isinstance(source, Generator | Custom)
        terms = source.terms.replace(tenant_shares=jax.device_put(shares / shares.sum()))
        return dataclasses.replace(workload, source=source.replace(terms=terms), tenants=names)

    def _replayed(self, workload: Workload, trace: Trace) -> Workload:
        if self.shares is not None or isinstance(self.quotas, Sequence):
            raise InputError(
                "a trace names its tenants; write tenants.quotas.NAME=GPUS, and no shares"
            )
        rows, source = trace.jobs[workload.first_row :], workload.source
        known = [key for key in _COLUMNS if key in rows and (rows[key] != "").any()]
        if not known:
            raise InputError(f"{trace.path}: has no column {' or '.join(_COLUMNS)}, for tenants")
        check_choice("tenants.by", column := self.by or known[0], known)
        tenant, names = pd.factorize(rows[column].replace("", "(none)"), sort=True)
        if len(names) > MAX_TENANTS:
            raise InputError(
                f"{trace.path}: {column} has {len(names):,} values, past the limit of "
                f"{MAX_TENANTS:,} tenants"
            )
        assert isinstance(source, Replay)
        request = source.jobs.request.replace(tenant=jax.device_put(tenant.astype(np.int32)))
        source = source.replace(jobs=source.jobs.replace(request=request))
        return dataclasses.replace(workload, source=source, tenants=tuple(names))

    def _gpus(self, names: tuple[str, ...]) -> list[int]:
        if isinstance(self.quotas, Mapping):
            given = {str(name): gpus for name, gpus in self.quotas.items()}
            for name in given.keys() - set(names):
                check_choice("tenant", name, names[:30])
            quotas: Sequence[object] = [given.get(name, 0) for name in names]
        else:
            quotas = as_tuple(self.quotas) * (
                1 if isinstance(self.quotas, Sequence) else len(names)
            )
        if len(quotas) != len(names):
            raise InputError(
                f"tenants.quotas lists {len(quotas)} tenants, but there are {len(names)}"
            )
        return [check_count("tenants.quotas", gpus, 0, MAX_GPUS) for gpus in quotas]
