"""The base class of every dataclass that JAX passes around."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
from flax import serialization, struct


class PyTreeNode(struct.PyTreeNode):  # noqa: TID251
    """Flax's `PyTreeNode`, except that JAX cannot mistake one subclass for another.

    Flax uses `register_dataclass`, under which two classes have equal tree structures if their
    fields line up. A jitted function then sometimes runs the program that it traced for the other
    class, such as `drf` in place of `afs`. JAX does compare the classes of custom nodes.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        dataclasses.dataclass(**{"frozen": True} | options)(cls)
        # This mark stops flax from registering the class too, even under `@struct.dataclass`.
        cls._flax_dataclass = True  # type: ignore[attr-defined]
        super().__init_subclass__()  # type: ignore[no-untyped-call]
        _register(cls)


def _register(cls: Any) -> None:
    fields = dataclasses.fields(cls)
    traced = [field.name for field in fields if field.metadata.get("pytree_node", True)]
    static = [field.name for field in fields if field.name not in traced]
    keys = [jax.tree_util.GetAttrKey(name) for name in traced]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in traced], tuple(getattr(node, n) for n in static)

    def flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, settings = flatten(node)
        return list(zip(keys, children, strict=True)), settings

    def unflatten(settings: tuple[Any, ...], children: Iterable[Any]) -> Any:
        return cls(**dict(zip(traced + static, (*children, *settings), strict=True)))

    def by_name(node: Any) -> dict[str, Any]:
        return {name: getattr(node, name) for name in traced}

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    serialization.register_serialization_state(
        cls,
        lambda node: serialization.to_state_dict(by_name(node)),
        lambda node, state: node.replace(**serialization.from_state_dict(by_name(node), state)),
    )
