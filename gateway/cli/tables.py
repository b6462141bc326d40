"""Prints rows as a table, JSON or CSV. Whatever is in a cell stays text."""

import csv
import json
import re
import sys
import unicodedata
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Any

import typer

Row = dict[str, Any]

_FORMULA_SIGNS = "=+-@"
# A spreadsheet that splits at semicolons starts a cell after each, quotes or not.
_INNER_FORMULA = re.compile(r"""(?<=;)(?=[ "]*[=+\-@])""")


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


FormatOption = Annotated[Format, typer.Option("--format", case_sensitive=False)]


def print_rows(columns: Sequence[str], rows: Sequence[Row], form: Format) -> None:
    if form is Format.JSON:
        print(json.dumps([{name: row[name] for name in columns} for row in rows], indent=2))
    elif form is Format.CSV:
        lines = ([_for_spreadsheet(row[name]) for name in columns] for row in rows)
        csv.writer(sys.stdout).writerows([columns, *lines])
    else:
        _print_table(columns, rows)


def _for_spreadsheet(value: Any) -> Any:
    if not isinstance(value, str):
        return f"{value:.6f}" if isinstance(value, float) else value
    # Some spreadsheets skip leading spaces, and take full-width signs for the plain ones.
    visible = (each for each in value if each.isprintable() and not each.isspace())
    sign = unicodedata.normalize("NFKC", next(visible, "a"))[0]
    return "'" * (sign in _FORMULA_SIGNS) + _INNER_FORMULA.sub("'", printable(value))


def printable(text: str) -> str:
    """CSV is often read in a terminal too, which would obey control characters."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _print_table(columns: Sequence[str], rows: Sequence[Row]) -> None:
    from rich.cells import cell_len

    lines = [list(columns), *([_for_terminal(row[name]) for name in columns] for row in rows)]
    for at, name in enumerate(columns):
        width = max(cell_len(line[at]) for line in lines)
        is_number = any(type(row[name]) in (int, float) for row in rows)
        for line in lines:
            gap = " " * (width - cell_len(line[at]))
            line[at] = gap + line[at] if is_number else line[at] + gap
    print("\n".join("  ".join(line).rstrip() for line in lines))


def _for_terminal(value: Any) -> str:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None:
        return "-"
    return f"{value:,.6f}" if isinstance(value, float) else f"{value:,}"
