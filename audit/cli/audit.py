from pathlib import Path
from typing import Literal

import click

from railcheck.audit.cli import running
from railcheck.audit.cli.connection import Connection, connection_options
from railcheck.audit.cli.output import json_option


@click.command("audit")
@running.inventory_option
@running.hosts_option
@click.option("-x", "--exclude", metavar="HOSTS", help="Leave these hosts out.")
@click.option("--shard", metavar="K/N", help="Audit the Kth of N parts of the fleet; see `merge`.")
@running.hardware_option
@click.option("--profile", type=click.Choice(["nightly"]), default="nightly", show_default=True)
@running.only_option
@running.fail_on_option
@click.option(
    "--previous",
    type=click.Path(path_type=Path),
    metavar="RUN",
    help="Compare counters with this run, not the last.",
)
@running.out_option
@connection_options
@running.verbose_option
@json_option
def command(
    inventory_path: Path | None,
    hosts: str | None,
    exclude: str | None,
    shard: str | None,
    hardware: str | None,
    profile: str,
    only: tuple[str, ...],
    fail_on: Literal["fail", "warn"] | None,
    previous: Path | None,
    out: Path | None,
    connection: Connection,
    verbose: bool,
    as_json: bool,
) -> int:
    """Audit a fleet. The nightly profile only reads."""
    from railcheck.audit.workflows.audit import AuditRequest, audit
    from railcheck.audit.workflows.shards import take_shard
    from railcheck.audit.workflows.site import load_site

    site = load_site(inventory_path, hosts, exclude)
    names = list(site.inventory.nodes)
    site = site.with_hardware(hardware, names)
    names, labels = take_shard(names, shard) if shard else (names, {})
    request = AuditRequest(
        site,
        names,
        connection,
        profile=profile,
        out=out,
        only=site.patterns(only),
        fail_on=fail_on or "fail",
        previous=previous,
        labels=labels,
    )
    return running.show_run(audit(request, running.progress_bar), as_json, verbose)
