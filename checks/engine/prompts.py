"""The shell prompts in a pasted terminal: what was run, and where."""

import re
from typing import NamedTuple

HOST = r"[A-Za-z0-9][\w.-]{0,252}"
_SSH_OPTION = r"-[46AaCnqTtvXx]{1,8} +|-[bcFiJlop] *\S{1,200} +"
_SSH = rf"ssh +(?:{_SSH_OPTION}){{0,8}}(?:[\w.-]+@)?(?P<remote>{HOST}) +['\"]?"
_PROMPT = re.compile(
    rf"^(?:\(\S+\) )?\[?[\w.-]+@(?P<host>{HOST})[: ][^\n$#]{{0,200}}[$#] +"
    rf"(?:(?:sudo +)?{_SSH}(?=[\w/]))?(?:sudo +(?:-\w +){{0,4}})?(?P<program>\S+)",
    re.MULTILINE,
)


class Prompt(NamedTuple):
    start: int
    host: str
    """Where the command ran: under `ssh HOST COMMAND`, that host."""
    program: str


def prompts_in(text: str) -> list[Prompt]:
    return [
        Prompt(each.start(), each["remote"] or each["host"], each["program"].rpartition("/")[2].strip("'\""))
        for each in (_PROMPT.finditer(text) if "@" in text else ())
    ]
