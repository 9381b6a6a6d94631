"""Where commands print: reports on stdout, all else on stderr."""

import sys
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.console import Console

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document on stdout, all else on stderr."
)


def console(stderr: bool = False) -> "Console":
    """A console that reads no markup in what it prints. Pass node text through `printable` too."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(document: object) -> None:
    """Print structs, dataclasses and plain values as one JSON document."""
    from railcheck.reports.json_document import render

    sys.stdout.write(render(document))
    sys.stdout.flush()


def note(message: str) -> None:
    from railcheck.reports.text import printable

    click.echo(printable(message), err=True)
