"""What the command line says about reaching nodes. Imported at start-up, so it stays light."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from railcheck.inventory.settings.ssh import SshSettings


@dataclass(frozen=True)
class Connection:
    """Overrides of the inventory's `ssh` section, under the same names. None leaves a setting as it is."""

    transport: str | None = None
    user: str | None = None
    port: int | None = None
    identity_file: str | None = None
    known_hosts: str | None = None
    config_file: str | None = None
    proxy_jump: str | None = None
    host_keys: str | None = None
    sudo: str | None = None
    concurrency: int | None = None
    connect_timeout_s: float | None = None
    command_timeout_s: float | None = None
    node_timeout_s: float | None = None
    deadline_s: float | None = None

    def over(self, settings: "SshSettings") -> "SshSettings":
        given = {name: value for name, value in vars(self).items() if value is not None}
        return settings.model_copy(update=given)
