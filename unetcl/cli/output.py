"""Tables and JSON for the commands. Results go to stdout; notices go to stderr through logging."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def print_json(value: Any) -> None:
    """Strict JSON: NaN and infinity become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [finite(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    click.echo(json.dumps(finite(value), indent=2, default=str))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, never wrapped or cut; one that holds only numbers is set to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    columns = []
    for index, header in enumerate(headers):
        column = [row[index] for row in cells]
        width = max(map(len, [header, *column]))
        numeric = all(cell.lstrip("-")[:1].isdigit() or cell in ("", "-") for cell in column)
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in [header, *column]])
    for number, line in enumerate(zip(*columns, strict=True)):
        click.secho("  ".join(line).rstrip(), bold=number == 0)


def printable(text: str) -> str:
    """Text from a file or a file name, with control characters spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_bytes(count: float) -> str:
    for unit in "B", "kB", "MB", "GB":
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
