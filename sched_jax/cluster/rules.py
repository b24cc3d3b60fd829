"""What a site's files say of who may run first: partitions, accounts, QOS and blocks, by name."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

ROOT = "root"  # the account above all others
MAX_ASSOCIATIONS = 100_000  # of accounts, and of users in them
MAX_DEPTH = 16  # of the tree of accounts, with its users


class PartitionRules(NamedTuple):
    tier: int = 1
    job_factor: int = 1
    is_preemptable: bool = False  # by a higher tier


class Association(NamedTuple):
    """An account, or a user in an account."""

    parent: str  # the account above it
    shares: float | None  # None: it has its parent's fair share


class Qos(NamedTuple):
    priority: float
    preempts: tuple[str, ...]
    is_preemptable: bool


@dataclass(frozen=True)
class SiteRules:
    partitions: dict[str, PartitionRules] = field(default_factory=dict)
    # By account and user. An account itself has the user ''.
    associations: dict[tuple[str, str], Association] = field(default_factory=dict)
    qos: dict[str, Qos] = field(default_factory=dict)
    preempt_by: str = ""  # or 'qos', or 'partition'
    node_weights: dict[str, int] = field(default_factory=dict)  # those that are not 1
    wants_blocks: bool = False
    blocks: dict[str, int] = field(default_factory=dict)  # each node's base block
    block_sizes: tuple[int, ...] = ()  # in nodes, from the base block up

    @staticmethod
    def joined(parts: Iterable["SiteRules"]) -> "SiteRules":
        """Joins the rules of several files. Later ones prevail."""
        values: dict[str, Any] = {}
        for part in parts:
            for key in (each.name for each in dataclasses.fields(part)):
                if value := getattr(part, key):
                    values[key] = values.get(key, {}) | value if isinstance(value, dict) else value
        return SiteRules(**values)
