"""Finds the rows of sums and averages that people add to a table in a spreadsheet."""

from collections.abc import Sequence

import numpy as np

from ..cells import TOTAL
from ..table import Table

_LABEL = rf"{TOTAL}|sub-?totals?:?|(average|mean):?"
_LEAST_ROWS_SUMMED = 3  # fewer may add up to the next one by chance


def without_totals(
    table: Table, ids: str | None, submit: str, amounts: Sequence[str]
) -> tuple[Table, dict[str, int]]:
    """Removes the rows of totals, and counts them for `Records.skipped`.

    A job may be named "total", so the row's other cells must bear its label out.
    """
    is_labelled, is_total = np.zeros((2, len(table.lines)), bool)
    for column in {next(iter(table.columns)), ids or submit, submit}:
        if not table.is_typed(column):
            found = np.asarray(table.text(column).str.fullmatch(_LABEL))
            is_labelled |= found
            is_total |= found & (column in (submit, *amounts))
    if is_labelled.any() and not is_labelled.all():
        is_total |= is_labelled & table.is_missing(submit)
        if ids and table.text(ids)[~is_labelled].str.match(r"\d").all():
            is_total |= is_labelled & ~table.text(ids).str.match(r"\d").to_numpy()
        for column in amounts:
            values = table.parsed(column, clock=True)
            others = values[~is_labelled & ~np.isnan(values)]
            for summary in (others.sum(), others.mean()) if len(others) > 1 else ():
                is_total |= is_labelled & np.isclose(values, summary, rtol=1e-3)
    elif amounts and len(is_total) > _LEAST_ROWS_SUMMED:
        # A label in another language looks like an id, so then the times must add up as well.
        has_id = ids is not None and not table.is_missing(ids)[-1]
        summed = [*amounts, submit] if has_id else amounts
        is_total[-1] = all(_ends_with_its_sum(table, column) for column in summed)
    if not is_total.any():
        return table, {}
    return table.where(~is_total), {"a spreadsheet's totals": int(is_total.sum())}


def _ends_with_its_sum(table: Table, column: str) -> bool:
    values = table.parsed(column, clock=True)
    return bool(values[-1] > 0 and np.isclose(values[-1], np.nansum(values[:-1])))
