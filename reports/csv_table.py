"""Results as CSV that a spreadsheet will not execute."""

import csv
import io
import json
from collections.abc import Iterable, Sequence

from railcheck.checks.model.result import Results
from railcheck.reports.text import printable

COLUMNS = (
    "node",
    "check",
    "status",
    "component",
    "message",
    "observed",
    "expected",
    "drain",
    "waived",
    "caused_by",
    "fix",
)
FORMULA_STARTS = ("=", "+", "-", "@", "\N{FULLWIDTH EQUALS SIGN}")


def render(results: Results) -> str:
    rows = (
        (
            *(each.node, each.check, each.status.value, each.component, each.message),
            *(
                each.observed,
                each.expected,
                each.drain,
                each.waived,
                each.caused_by and each.caused_by.check,
                each.fix,
            ),
        )
        for each in results.results
    )
    return table(COLUMNS, rows)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    # All quoted, so that a spreadsheet that splits on `;` starts no cell inside one of ours.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow(columns)
    writer.writerows([_cell(value) for value in row] for row in rows)
    return text.getvalue()


def _cell(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        return json.dumps(value)
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
