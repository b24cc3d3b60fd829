"""The highest of many gains, kept up to date as they change one at a time.

A CPU core replays the matches on one path of a binary tree. Replicas that run side by side search
all their gains at once.
"""

from typing import cast

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from .lanes import is_serial
from .pytree import PyTreeNode
from .rows import get_row, set_row

Tree = Int[Array, "entries 2"]


def _bits(gains: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Turns positive gains into integers of the same order, and the other gains into zero."""
    return lax.bitcast_convert_type(jnp.where(gains > 0, gains, 0).astype(jnp.float32), jnp.int32)


def _play(match: Array, tree: Tree) -> Tree:
    left, right = get_row(tree, 2 * match), get_row(tree, 2 * match + 1)
    return set_row(tree, match, jnp.where(right[0] > left[0], right, left))


def play_all(tree: Tree, first_leaf: Array) -> Tree:
    return cast(Array, lax.fori_loop(1, first_leaf, lambda i, t: _play(first_leaf - i, t), tree))


def play_path(tree: Tree, leaf: Array) -> Tree:
    def climb(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
        return carry[0] >> 1, _play(*carry)

    return lax.while_loop(lambda carry: carry[0] > 0, climb, (leaf >> 1, tree))[1]


class Tournament(PyTreeNode):
    """A binary tree of gains and their positions. Entry `i` is the winner of `2i` and `2i + 1`."""

    tree: Tree
    first_leaf: Int[Array, ""]
    root: Int[Array, " 2"]  # held apart, or XLA would copy the tree to read it during an update

    @staticmethod
    def of(bits: Int[Array, " n"], length: Int[Array, ""]) -> "Tournament":
        first_leaf = 1 << (32 - lax.clz(jnp.maximum(length, 2) - 1))
        room = 2 << max(len(bits) - 1, 1).bit_length()
        bits = lax.dynamic_update_slice(jnp.zeros(room, jnp.int32), bits, [first_leaf])
        position = jnp.arange(room, dtype=jnp.int32) - first_leaf
        tree = play_all(jnp.stack([bits, position], axis=1), first_leaf)
        return Tournament(tree, first_leaf, tree[1])

    @property
    def leader(self) -> tuple[Int[Array, ""], Float[Array, ""]]:
        """The position of the first highest gain, and that gain, or zero if none is positive."""
        return self.root[1], lax.bitcast_convert_type(self.root[0], jnp.float32)

    def with_gain(self, position: Int[Array, ""], gain: Float[Array, ""]) -> "Tournament":
        leaf = self.first_leaf + position
        tree = play_path(set_row(self.tree, leaf, jnp.stack([_bits(gain), position])), leaf)
        return self.replace(tree=tree, root=tree[1])


class Search(PyTreeNode):
    """Finds the leader as a `Tournament` does, but by looking at every gain."""

    bits: Int[Array, " n"]

    @property
    def leader(self) -> tuple[Int[Array, ""], Float[Array, ""]]:
        position = jnp.argmax(self.bits).astype(jnp.int32)
        return position, lax.bitcast_convert_type(self.bits.max(), jnp.float32)

    def with_gain(self, position: Int[Array, ""], gain: Float[Array, ""]) -> "Search":
        return Search(jnp.where(jnp.arange(len(self.bits)) == position, _bits(gain), self.bits))


Ranking = Tournament | Search


def ranking(gains: Float[Array, " n"], length: Int[Array, ""]) -> Ranking:
    """Ranks the leading `length` gains."""
    bits = jnp.where(jnp.arange(len(gains)) < length, _bits(gains), 0)
    return Tournament.of(bits, length) if is_serial() else Search(bits)
