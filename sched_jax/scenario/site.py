"""Turns what a site's files say of accounts, partitions and QOS into the cluster's `Site`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
import pandas as pd
from jax import Array, device_put

from ..cluster.cluster import Cluster
from ..cluster.layout import Layout
from ..cluster.rules import MAX_DEPTH, ROOT, Association, PartitionRules, Qos, SiteRules
from ..cluster.site import ANY_USER, Accounts, Blocks, Partitions, Preemption, Site
from ..errors import InputError
from ..policies.fair_share import account_of
from ..workload.sources import Workload
from ..workload.trace import Trace
from .presets import Scenario

_FEWEST_LEAVES = 16  # so that small logs share a compiled program
_UNLISTED = Qos(0.0, (), True)
Leaf = tuple[str, str]  # an account, and a user in it


def with_site(cluster: Cluster, scenario: Scenario, workload: Workload) -> Cluster:
    """Gives the cluster its `site`, and adds to the workload's notes what had to be assumed."""
    layout = scenario.cluster.at_scale().layout
    rules = SiteRules() if layout is None else layout.rules
    request, notes = workload.table.request, workload.notes
    partitions = None
    if layout is not None and request.partition is not None:
        partitions = _partitions(layout, rules)
    qos = [rules.qos.get(name.lower(), _UNLISTED) for name in workload.names.qos]
    top = max((own.priority for own in rules.qos.values()), default=0)
    factors = np.array([own.priority / (top or 1) for own in qos], np.float32)
    has_qos = bool(qos and rules.qos and not scenario.read.get("qos"))
    site = Site(
        accounts=_accounts(scenario.trace, workload, rules.associations),
        partitions=partitions,
        qos_factor=device_put(factors) if has_qos else None,
        preemption=_preemption(rules, workload, partitions),
        node_rank=_node_rank(layout, rules),
        blocks=_blocks(layout, rules),
    )
    if layout is not None:
        notes += _missing(scenario, layout, workload)
    clock = _clock(scenario.trace, workload.first_row)
    if not clock and len(jax.tree.leaves(site)) == 1:
        return cluster
    return cluster.replace(site=site.replace(clock=device_put(np.float32(clock))))


def _clock(trace: Trace | None, first_row: int) -> float:
    if trace is None or not isinstance(trace.first_submit, str):
        return 0.0
    first = pd.Timestamp(trace.first_submit)
    return (
        float(60 * first.minute + first.second + trace.jobs["submit_time"].iloc[first_row]) % 3600
    )


def _missing(scenario: Scenario, layout: Layout, workload: Workload) -> Iterable[str]:
    """Says which of the site's settings need a file that was not given."""
    rules, knobs, names = layout.rules, layout.slurm_knobs, workload.names
    if knobs.get("weight_fairshare") and len(names.accounts) > 1 and not rules.associations:
        yield "All accounts have equal shares. Add the output of sshare -aP to cluster.file."
    ranks_qos = knobs.get("weight_qos") and not scenario.read.get("qos")
    if (ranks_qos or rules.preempt_by == "qos") and len(names.qos) > 1 and not rules.qos:
        yield (
            "No QOS preempts another"
            + ", and all have one priority" * bool(ranks_qos)
            + ". Add the output of sacctmgr -P show qos to cluster.file."
        )
    if unknown := [
        name for name in names.qos if name and rules.qos and name.lower() not in rules.qos
    ]:
        yield f"QOS that cluster.file does not list have priority 0: {', '.join(unknown[:10])}."
    if rules.wants_blocks and not rules.blocks:
        yield "Jobs are not kept inside blocks. Add topology.conf to cluster.file."


def _partitions(layout: Layout, rules: SiteRules) -> Partitions:
    own = [rules.partitions.get(name, PartitionRules()) for name in (*layout.partitions, "")]
    factor = np.array([each.job_factor for each in own], np.float32)
    has_node = np.array([*layout.partitions.values()])
    return Partitions(
        tier=_ranks([each.tier for each in own]),
        factor=device_put(np.minimum(factor / (factor[:-1].max() or 1), 1)),
        has_node=device_put(np.vstack([has_node, np.ones_like(has_node[0])])),
    )


def _ranks(values: Sequence[float]) -> Array:
    """Numbers the distinct values in ascending order."""
    ranks: Array = device_put(np.unique(values, return_inverse=True)[1].astype(np.int32))
    return ranks


def _preemption(
    rules: SiteRules, workload: Workload, partitions: Partitions | None
) -> Preemption | None:
    if rules.preempt_by == "partition" and partitions is not None:
        listed = (*workload.names.partitions, "")
        yields = [rules.partitions.get(name, PartitionRules()).is_preemptable for name in listed]
        rank = np.asarray(partitions.tier)
        has_node = np.asarray(partitions.has_node, np.float32)
        may_stop = (rank[:, None] > rank) & np.array(yields) & (has_node @ has_node.T > 0)
        may_stop[-1] = False
    elif rules.preempt_by == "qos" and (names := [name.lower() for name in workload.names.qos]):
        qos = [rules.qos.get(name, _UNLISTED) for name in names]
        rank = np.asarray(_ranks([own.priority for own in qos]))
        may_stop = np.array([[name in own.preempts for name in names] for own in qos])
        may_stop &= np.array([own.is_preemptable for own in qos])
        may_stop &= ~may_stop.T  # Slurm refuses two QOS that would preempt each other
    else:
        return None
    by_partition = rules.preempt_by == "partition"
    return (
        Preemption(device_put(may_stop), device_put(rank), by_partition) if may_stop.any() else None
    )


def _node_rank(layout: Layout | None, rules: SiteRules) -> Array | None:
    weights = [rules.node_weights.get(name, 1) for name in layout.names] if layout else []
    return _ranks(weights) if len(set(weights)) > 1 else None


def _blocks(layout: Layout | None, rules: SiteRules) -> Blocks | None:
    if layout is None or not rules.blocks:
        return None
    count = max(rules.blocks.values()) + 1
    base = np.array([rules.blocks.get(name, count) for name in layout.names], np.int32)
    return Blocks(device_put(base), count, rules.block_sizes)


def _accounts(
    trace: Trace | None, workload: Workload, given: Mapping[Leaf, Association]
) -> Accounts | None:
    """Gives the tree of the site's file, with the owners of jobs that the file lacks."""
    request, names = workload.table.request, workload.names
    if trace is None:
        tenants, users = (
            range(len(workload.tenants)),
            workload.drawn_users or np.unique(request.user),
        )
        ids = {(f"#{n}", ""): (n, ANY_USER) for n in tenants}
        ids, given = ids or {(ROOT, f"#{n}"): (0, n) for n in users}, {}
    else:
        accounts = names.accounts or workload.tenants or ("",)
        accounts = tuple(name.lower() if (name.lower(), "") in given else name for name in accounts)
        pairs = np.unique(np.stack([account_of(request), request.user], axis=1), axis=0).tolist()
        ids = {(accounts[a] or ROOT, names.users[u]): (a, u) for a, u in pairs}
    if len(ids) < 2:
        return None
    # A job without a user is charged to a user without a name, since '' is the account itself.
    ids = {(account, user or " "): own for (account, user), own in ids.items()}
    tree = dict(given)
    unlisted = sorted({account for account, _ in ids if (account, "") not in given} - {ROOT})
    if given and unlisted:
        workload.notes.append(
            f"Accounts that cluster.file does not list have one share, under root: "
            f"{len(unlisted):,}, such as {unlisted[0]}."
        )
    for account, user in ids:
        tree.setdefault((account, user), Association(account, 1.0))
    for parent in {own.parent for own in tree.values()} - {ROOT}:
        tree.setdefault((parent, ""), Association(ROOT, 1.0))
    return _as_arrays(tree, ids)


def _as_arrays(tree: Mapping[Leaf, Association], ids: Mapping[Leaf, Sequence[int]]) -> Accounts:
    paths = {key: _path(tree, key) for key in tree}
    among_siblings = defaultdict[tuple[Leaf, ...], float](float)
    for key, own in tree.items():
        among_siblings[paths[key][:-1]] += own.shares or 0
    leaves = [key for key in tree if key[1]]
    depth = max(2, *(len(paths[leaf]) for leaf in leaves))
    size = max(_FEWEST_LEAVES, 1 << (len(leaves) - 1).bit_length())
    branch, share = np.full((depth, size), -1, np.int32), np.ones((depth, size), np.float32)
    numbers: list[dict[Leaf, int]] = [{} for _ in range(depth)]
    for at, leaf in enumerate(leaves):
        for level, key in enumerate(path := paths[leaf]):
            branch[level, at] = numbers[level].setdefault(key, len(numbers[level]))
            share[level, at] = (tree[key].shares or 0) / (among_siblings[path[:level]] or 1)
    owners = np.full((size, 2), -1, np.int32)
    owners[: len(leaves)] = [ids.get(leaf, (-1, -1)) for leaf in leaves]
    return Accounts(*device_put((*owners.T, branch, share, np.arange(size) < len(leaves))))


def _path(tree: Mapping[Leaf, Association], key: Leaf) -> tuple[Leaf, ...]:
    """Lists the associations from the top down to this one, but for those with `parent`'s share."""
    chain = [key]
    while (parent := tree[chain[-1]].parent) != ROOT:
        chain.append((parent, ""))
        if len(chain) > MAX_DEPTH:
            raise InputError(
                f"cluster.file: the accounts above {key[0]!r} loop, or are over {MAX_DEPTH} deep"
            )
    return tuple(own for own in reversed(chain) if tree[own].shares is not None)
