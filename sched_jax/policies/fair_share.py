"""Slurm's fair share: the GPU time that each user in each account has had, against its shares."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..backend.lanes import when
from ..backend.pytree import PyTreeNode
from ..backend.rows import first_true, for_each, gather, get_row, greatest, is_ahead, set_row
from ..backend.segments import segment_reduce
from ..cluster.site import ANY_USER, Accounts
from ..sim.interface import Observation
from ..workload.jobs import Request

# Usage is added up in whole numbers, so that every device agrees.
_UNITS, _STEPS = 2.0**30, 2**10  # in all usage, and in the time between two recalculations


def account_of(request: Request) -> Int[Array, "*jobs"]:
    """Gives the account that each job is charged to: its own, or else its tenant's."""
    known = (request.account, request.tenant)
    return next((own for own in known if own is not None), request.user * 0)


class Formula(PyTreeNode):
    half_life: float
    period: float  # between two recalculations
    is_fair_tree: bool
    dampening: float
    charges_at_end: bool  # if not, a job's time since the last recalculation is never charged


class FairShare(PyTreeNode):
    """The usage so far, and the factors of priority that were last worked out from it."""

    recalculated: Float[Array, ""]  # when that was
    gpu_seconds: Float[Array, " leaves"]  # decayed up to then
    used: Float[Array, "levels leaves"]  # by each of a leaf's branches then, as a part of all usage
    # The jobs, as the last decision saw them.
    time: Float[Array, ""]
    leaf: Int[Array, " slots"]
    gpus: Int[Array, " slots"]  # asked for; 0 where there was no job
    run_time: Float[Array, " slots"]
    uncharged: Float[Array, " slots"]  # of the run time
    factor: Float[Array, " slots"]  # NaN until it is needed

    @staticmethod
    def empty(accounts: Accounts, num_slots: int) -> "FairShare":
        used, zero = jnp.zeros_like(accounts.share), jnp.float32(0)
        whole, real = jnp.zeros(num_slots, jnp.int32), jnp.zeros(num_slots)
        return FairShare(zero, used[0], used, zero, whole, whole, real, real, real + jnp.nan)

    def updated(
        self, accounts: Accounts, seen: Observation, formula: Formula, recalculated: Array
    ) -> "FairShare":
        """Charges the jobs that have run. `recalculated` is when priorities were last renewed."""
        # What was decided last may have been overruled by quotas, so this looks at what has run.
        has_ended = (self.gpus > 0) & (seen.is_new | ~seen.present)
        has_run = has_ended | (seen.run_time > self.run_time)

        def recalculate() -> tuple[Array, Array]:
            usage = self._usage_at(recalculated, has_run, formula)
            used = _by_branch(accounts, usage)

            def classic() -> Array:
                """It works out the accounts' usage before it charges the jobs that are running."""
                before = self._usage_at(recalculated - formula.period, has_run, formula)
                is_account = jnp.concatenate([accounts.branch[1:] >= 0, accounts.branch[:1] < -1])
                return jnp.where(is_account, _by_branch(accounts, before), used)

            return usage, when(~jnp.asarray(formula.is_fair_tree), classic, used)

        is_due, is_new = recalculated > self.recalculated, seen.is_new & seen.present
        usage, used = when(is_due, recalculate, (self.gpu_seconds, self.used))
        uncharged = jnp.where(is_due, 0, self.uncharged)
        uncharged += has_run * jnp.maximum(seen.now - jnp.maximum(self.time, recalculated), 0)

        def charge(slot: Array, usage: Array) -> Array:
            leaf, gpus, seconds = get_row((self.leaf, self.gpus, uncharged), slot)
            return set_row(usage, leaf, get_row(usage, leaf) + gpus * seconds * (leaf < len(usage)))

        def find_leaf(slot: Array, leaf: Array) -> Array:
            account, user = get_row((account_of(seen.request), seen.request.user), slot)
            is_own = (accounts.user == user) | (accounts.user == ANY_USER)
            return set_row(leaf, slot, first_true(is_own & (accounts.account == account)))

        return FairShare(
            recalculated=jnp.maximum(recalculated, self.recalculated),
            gpu_seconds=for_each(has_ended & formula.charges_at_end, charge, usage),
            used=used,
            time=seen.now,
            leaf=for_each(is_new, find_leaf, self.leaf),
            gpus=seen.request.gpus * seen.present,
            run_time=seen.run_time,
            uncharged=jnp.where(has_ended | is_new, 0, uncharged),
            factor=jnp.where(is_due | is_new, jnp.nan, self.factor),
        )

    def _usage_at(self, time: Array, has_run: Array, formula: Formula) -> Float[Array, " leaves"]:
        """Gives the usage as a recalculation at `time` would, if that is after the last one."""
        span = jnp.maximum(time - self.recalculated, 0)
        seconds = jnp.clip(self.uncharged + has_run * (time - self.time), 0, span)
        parts = self.gpus * jnp.round(seconds / jnp.maximum(span, 1e-9) * _STEPS).astype(jnp.int32)
        held = segment_reduce("add", parts, self.leaf, len(self.gpu_seconds)) / _STEPS
        decay = jnp.maximum(span / formula.half_life * math.log(2), 1e-20)
        return self.gpu_seconds * jnp.exp(-decay) - held * span * jnp.expm1(-decay) / decay

    def with_factors(
        self, accounts: Accounts, needed: Bool[Array, " slots"], formula: Formula
    ) -> "FairShare":
        """Works out the factors that are needed and not yet known, one association at a time."""

        def next_slot(factor: Array) -> Array:
            return first_true(needed & jnp.isnan(factor))

        def fill_all() -> Array:
            excess = _excess(accounts, self.used)
            classic = _classic(accounts, self.used, formula.dampening)

            def fill(carry: tuple[Array, Array]) -> tuple[Array, Array]:
                leaf = get_row(self.leaf, carry[0])
                own = jnp.where(
                    formula.is_fair_tree, _ranked(accounts, excess, leaf), get_row(classic, leaf)
                )
                factor = jnp.where(self.leaf == leaf, jnp.nan_to_num(own), carry[1])
                return next_slot(factor), factor

            start = (next_slot(self.factor), self.factor)
            return lax.while_loop(lambda carry: carry[0] < len(needed), fill, start)[1]

        return self.replace(
            factor=when(next_slot(self.factor) < len(needed), fill_all, self.factor)
        )


def _by_branch(
    accounts: Accounts, gpu_seconds: Float[Array, " leaves"]
) -> Float[Array, "levels leaves"]:
    most = jnp.maximum(greatest(gpu_seconds), 1e-30)
    roughly = jnp.ceil(gpu_seconds / most * 2**10).astype(jnp.int32).sum() / 2**10
    units = jnp.ceil(gpu_seconds / most / jnp.maximum(roughly, 1) * _UNITS).astype(jnp.int32)
    sums = [gather(segment_reduce("add", units, own, len(units)), own) for own in accounts.branch]
    return jnp.stack(sums) / jnp.maximum(units.sum(), 1)


def _excess(accounts: Accounts, used: Array) -> Float[Array, "levels leaves"]:
    """Gives each branch's part of its siblings' usage, over its part of their shares."""
    above = jnp.concatenate([jnp.ones_like(used[:1]), used[:-1]])
    excess = jnp.where(
        accounts.share > 0, used / jnp.maximum(above, 1e-30) / accounts.share, jnp.inf
    )
    return jnp.where(accounts.branch >= 0, excess, 0)


def _ranked(accounts: Accounts, excess: Array, leaf: Int[Array, ""]) -> Float[Array, ""]:
    """Fair Tree: ranks the users by their accounts from the top down, and last by their own use."""
    own = [get_row(level, leaf) for level in excess]
    ahead = jnp.sum(accounts.is_real & is_ahead(own, list(excess)))
    return 1 - ahead / accounts.is_real.sum()


def _classic(accounts: Accounts, used: Array, dampening: float) -> Float[Array, " leaves"]:
    """The classic formula, in which a branch bears its share of what its siblings have used."""
    effective, shares = used[0], accounts.share[0]
    for own, share in zip(used[1:], accounts.share[1:], strict=True):
        effective, shares = own + (effective - own) * share, shares * share
    return jnp.where(shares > 0, jnp.exp2(-effective / shares / dampening), 0)
