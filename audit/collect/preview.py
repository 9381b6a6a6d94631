"""Some of a node's records, handed over while the rest are still being read."""

from collections.abc import Callable
from dataclasses import dataclass

from railcheck.audit.collect.frames import Frames
from railcheck.audit.collect.script import Step
from railcheck.checks.model.snapshot import Capture, Outcome, Scope


@dataclass(frozen=True)
class Preview:
    commands: frozenset[str]
    on_capture: Callable[[Capture], object]
    """Called at most once for a node, when these commands have answered. It holds up that node's output."""


class Previewer:
    """Takes one collector's output as it comes."""

    def __init__(self, preview: Preview, node: str, steps: tuple[Step, ...], token: str) -> None:
        self._preview, self._node = preview, node
        self._awaited = tuple(step for step in steps if step.command.name in preview.commands)
        self._frames, self._end = Frames("", token), f"{token} end\n".encode()
        self._unframed = bytearray()

    def take(self, data: bytes) -> None:
        if not self._awaited:
            return
        searched = max(0, len(self._unframed) - len(self._end))
        self._unframed += data
        if (end := self._unframed.rfind(self._end, searched)) < 0:
            return
        end += len(self._end)
        self._frames.add(self._unframed[:end].decode(errors="replace"))
        del self._unframed[:end]
        records = self._frames.records(self._awaited)
        answered = {each.command for each in records}
        if len(answered) == len(self._awaited) and all(x.outcome is not Outcome.NOT_RUN for x in records):
            self._awaited = ()
            self._preview.on_capture(Capture(Scope.NODE, self._node, records))
