"""Finds the nodes that meet a constraint on their features, as Slurm's `--constraint` writes it."""

import re
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool

Nodes = Bool[np.ndarray, " nodes"]
_TOKEN = re.compile(r"[&|,()\[\]]|[^&|,()\[\]\s]+")
_MAX_TOKENS = 256


def meeting(constraint: str, having: Callable[[str], Nodes]) -> list[Nodes]:
    """Gives the sets of nodes that meet a constraint. All nodes of a job must be in one of them.

    `&` and `|` apply from left to right, unless there are parentheses. Only `[a|b]` gives several
    sets, since it asks for nodes that all have the same one of these features.

    Raises:
        ValueError: If the text is no such expression, or counts nodes as `a*2` does.
    """
    tokens = _TOKEN.findall(constraint)[::-1]
    if len(tokens) > _MAX_TOKENS or "*" in constraint:
        raise ValueError(constraint)

    def operand() -> list[Nodes]:
        token = tokens.pop() if tokens else ")"
        if token in "&|,)]":
            raise ValueError(constraint)
        if token not in "([":
            return [having(token)]
        sets = expression(is_matching=token == "[")
        if not tokens or token + tokens.pop() not in ("()", "[]"):
            raise ValueError(constraint)
        return sets

    def expression(is_matching: bool) -> list[Nodes]:
        sets = operand()
        while tokens and tokens[-1] in "&|,":
            is_or, others = tokens.pop() == "|", operand()
            if is_or and is_matching:
                sets += others
            else:
                sets = [one | other if is_or else one & other for one in sets for other in others]
            if len(sets) > _MAX_TOKENS:
                raise ValueError(constraint)
        return sets

    sets = expression(is_matching=False)
    if tokens:
        raise ValueError(constraint)
    return sets


def short_type(name: str) -> str:
    """Spells a GPU type without its maker and punctuation: `NVIDIA-A100_80GB` is `a10080gb`."""
    plain = re.sub(r"nvidia|tesla|geforce|[dh]gx|[\W_]", "", name.lower())
    return re.sub("^(?=2080)", "rtx", plain)


def is_of_type(name: str, kind: str) -> bool:
    """Tells whether a site's name for a GPU, such as `tesla_v100s`, is one of the type `kind`."""
    return bool(re.match(rf"{re.escape(kind)}(?!0)", short_type(name)))


def mig_share(name: str) -> float:
    """Gives the share of a GPU's compute that a MIG slice such as `3g.20gb` has, or else 1."""
    found = re.search(r"([1-7])g[._-]?(\d+)gb", name.lower())
    if found is None:
        return 1.0
    # An A30 has four parts, and is the only GPU with these sizes. The others have seven.
    parts = 4 if found.groups() in (("1", "6"), ("2", "12"), ("4", "24")) else 7
    return int(found[1]) / parts
