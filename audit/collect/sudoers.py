"""The sudoers rules that let the collector run the declared commands as root, and nothing else."""

import re
from collections.abc import Iterable, Iterator

from railcheck.checks.model.command import Command, Root
from railcheck.inventory.errors import InputError

TIMEOUT = "/usr/bin/timeout"
PREFIX = f"{TIMEOUT} -s KILL [0-9][0-9][0-9][0-9]"
SECURE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# A `*` in sudoers also matches spaces, and with them further options. So each rule that has one is
# followed by rules that refuse all but a plain word there. Regular expressions would need sudo 1.9.10.
WORD = "[A-Za-z0-9]*"
NOT_A_WORD = r"*[!A-Za-z0-9_.\:-]*"

_PLACEHOLDER = re.compile(r"\{\w*\}")
_ACCOUNT = re.compile(r"%?[A-Za-z_][\w.@-]*", re.ASCII)
_NEVER_IN_A_RULE = re.compile(r"[\x00-\x1f\x7f\\*?\[\]]")


def sudoers(commands: Iterable[Command], user: str) -> str:
    """`user` is an account, or `%group`."""
    if not _ACCOUNT.fullmatch(user) or re.fullmatch(r"[A-Z][A-Z0-9_]*|Defaults|\w+_Alias", user):
        raise InputError(f"{user!r} is not the name of an account, or of a %group")
    as_root = {each.argv: each for each in commands if each.root is not Root.NO and each.collected}
    lines = [
        "# Written by `railcheck sudoers`: the commands that a passive audit runs as root.",
        "# Check it with `visudo -cf`, and write it again after an upgrade.",
        f"Defaults:{user} !requiretty",
        f'Defaults!{TIMEOUT} env_reset, !setenv, secure_path="{SECURE_PATH}"',
    ]
    # The last rule that matches decides, so a longer command must follow the refusals of a shorter one.
    for argv in sorted(as_root, key=lambda argv: (argv[0], len(argv), argv)):
        lines += [f"{user} ALL=(root) NOPASSWD: {rule}" for rule in _rules(as_root[argv])]
    return "\n".join(lines) + "\n"


def _rules(command: Command) -> Iterator[str]:
    line = " ".join(command.argv)
    if _NEVER_IN_A_RULE.search(line) or _PLACEHOLDER.search(command.argv[0]) or command.argv[0] == "sh":
        raise InputError(f"the command {command.name} cannot be allowed in sudoers without allowing more")
    parts = [re.sub(r"([,:=#])", r"\\\1", part) for part in _PLACEHOLDER.split(line)]
    yield f"{PREFIX} {WORD.join(parts)}"
    for place in range(1, len(parts)):
        yield f"!{PREFIX} {'*'.join(parts[:place])}{NOT_A_WORD}{'*'.join(parts[place:])}"
