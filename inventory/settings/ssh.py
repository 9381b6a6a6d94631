"""How to reach nodes. What is left unset comes from the user's SSH configuration."""

from typing import Literal

from pydantic import Field

from railcheck.inventory.section import Section


class SshSettings(Section):
    hostname: str | None = None
    """The address to connect to, where it is not the node's name."""
    user: str | None = None
    port: int | None = Field(default=None, ge=1, le=65535)
    identity_file: str | None = None
    known_hosts: str | None = None
    proxy_jump: str | None = None
    sudo: Literal["auto", "always", "never"] = "auto"
    """Whether commands that need root go through `sudo -n`."""
