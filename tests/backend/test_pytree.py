import dataclasses
import itertools

import jax
import numpy as np
import pytest
from flax import serialization, struct

import sched_jax as sj
from sched_jax.registry import POLICIES


@pytest.mark.parametrize("base", [sj.Policy, sj.Placer, sj.Effect, sj.StepTimeModel])
def test_jit_tells_apart_classes_whose_fields_line_up(base):
    """With flax's base class, JAX 0.10 ran another class's program for about one in seven."""

    def part(number):
        return type("Own", (base,), {"number": number})()

    assert jax.tree.structure(part(0)) != jax.tree.structure(part(1))
    size = jax.jit(lambda own: np.zeros(own.number))
    assert [size.eval_shape(part(n)).size for n in range(150)] == list(range(150))


def test_built_in_policies_of_different_classes_have_different_structures():
    for one, other in itertools.combinations((each.default for each in POLICIES.values()), 2):
        if type(one) is not type(other):
            assert jax.tree.structure(one) != jax.tree.structure(other)


@struct.dataclass
class Own(sj.Policy, kw_only=True):
    name: str = struct.field(pytree_node=False, default="own")
    weight: float


def test_a_users_class_is_still_a_flax_dataclass():
    own = Own(name="mine", weight=2.0)
    assert isinstance(own, struct.PyTreeNode)  # noqa: TID251
    assert jax.tree.map(lambda x: x + 1, own) == own.replace(weight=3.0)
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(own)] == [".weight"]
    assert serialization.to_state_dict(own) == {"weight": 2.0}
    assert serialization.from_bytes(own.replace(weight=0.0), serialization.to_bytes(own)) == own
    with pytest.raises(dataclasses.FrozenInstanceError):
        own.weight = 1.0
