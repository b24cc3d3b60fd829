"""Judges a paper's claims by the tables of its figures, and writes the reproduction page."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from ..report import markdown
from ..report.table import change
from .experiment import Figure
from .points import At

Judge = Callable[[pd.DataFrame], tuple[str, str]]  # gives our result, and the verdict

_INTRODUCTION = """\
**The papers' full texts were not at hand**, only abstracts, authors' code and readers' notes. A
paper's figure stands here only if we could read it in those, and some claims are our reading of an
abstract or a recollection. Our scenarios are not the papers' testbeds, so a claim that fails here
may hold there.

Ours are paired changes with 95% intervals. A claim holds if the whole interval has its sign, and
its far end reaches the published size. "In direction only" falls short of that size; "not shown"
means that the interval leaves it open. Intervals leave out the variation between training seeds,
unless the figure says otherwise."""


@dataclass(frozen=True)
class Claim:
    text: str
    figure: Figure
    judge: Judge
    published: str = "not read"


@dataclass(frozen=True)
class Paper:
    """A section of the reproduction page."""

    title: str
    reconstructed: str  # says which parts follow the paper, and which are ours
    claims: Sequence[Claim]


def decided(holds: bool, fails: bool) -> str:
    return "yes" if holds else "no" if fails else "not shown"


def verdict(row: pd.Series, sign: int, size: float = 0) -> str:
    """Judges the claim that a row's change has this sign, and at least this size."""
    low, high = sorted(sign * row[["change_low", "change_high"]])
    return "in direction only" if low > 0 and high < size else decided(low > 0, high < 0)


def _at(table: pd.DataFrame, at: At) -> pd.Series:
    return table.set_index(["panel", "series", "x"]).loc[[at]].iloc[0]


def rises(at: At, size: float = 0, sign: int = 1) -> Judge:
    return lambda table: (change(_at(table, at)), verdict(_at(table, at), sign, size))


def falls(at: At, size: float = 0) -> Judge:
    return rises(at, size, -1)


def within(at: At, margin: float) -> Judge:
    def judge(table: pd.DataFrame) -> tuple[str, str]:
        low, high = (row := _at(table, at))[["change_low", "change_high"]]
        return change(row), decided(-margin < low and high < margin, low > margin or high < -margin)

    return judge


def page(
    command: str,
    papers: Iterable[Paper],
    figures: Iterable[Figure],
    tables: Mapping[str, pd.DataFrame],
) -> str:
    """Gives the page as Markdown. `tables` holds those of the figures that were drawn, by name."""

    def cells(claim: Claim) -> list[str]:
        if (name := claim.figure.name) not in tables:
            return [claim.text, claim.published, "", "skipped: needs `data=`"]
        return [f"[{claim.text}]({name}.png)", claim.published, *claim.judge(tables[name])]

    parts = ["# Reproduction", f"Written by `{command}`.", _INTRODUCTION]
    for paper in papers:
        table = markdown.table(
            ["claim", "published", "ours", "holds"], [*map(cells, paper.claims)], 4
        )
        parts += [f"## {paper.title}", paper.reconstructed, table]
    rows = [[f"[`{f.name}`]({f.name}.png)", f.title] for f in figures if f.name in tables]
    return "\n\n".join([*parts, "## Figures", markdown.table(["`figure=`", "shows"], rows, 2)])
