from pathlib import Path

import click

from railcheck.audit.cli import running
from railcheck.audit.cli.connection import Connection, connection_options
from railcheck.audit.cli.output import json_option, note, print_json
from railcheck.audit.cli.paths import UserPath
from railcheck.inventory.errors import InputError

EXIT_INCOMPLETE = 3


@click.command("discover")
@running.hosts_option
@running.inventory_option
@click.option("-o", "--out", type=UserPath(dir_okay=False), help="A new file. Default: stdout.")
@connection_options
@json_option
def command(
    hosts: str | None, inventory_path: Path | None, out: Path | None, connection: Connection, as_json: bool
) -> int:
    """Write an inventory from live nodes, grouped by hardware. Exits 3 if some could not be read."""
    from railcheck.audit.store.files import write_atomically
    from railcheck.audit.workflows.discover import discover
    from railcheck.audit.workflows.site import load_site

    if out and (out.exists() or not out.parent.is_dir()):
        raise InputError("exists already" if out.exists() else "its folder does not exist", out)
    found = discover(load_site(inventory_path, hosts), connection, running.progress_bar)
    if out:
        write_atomically(out, found.as_yaml().encode(), mode=0o644)
    if as_json:
        print_json(found.document)
    elif not out:
        click.echo(found.as_yaml(), nl=False)
    for name, cause in found.unseen.items():
        note(f"{name} was not read: {cause}")
    return EXIT_INCOMPLETE if found.unseen else 0
