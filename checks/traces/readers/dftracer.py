"""DFTracer traces: one event a line. Counts and sums are exact; what is kept per event is bounded."""

import re
from collections.abc import Iterator
from operator import attrgetter
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np

from railcheck.checks.traces.model import Gap, NotATraceError, RankTrace
from railcheck.checks.traces.readers.chrome import refuse_damage, refuse_long_record
from railcheck.checks.traces.readers.dftracer_process import Labels, Line, Process, arguments
from railcheck.checks.traces.readers.fields import MAX_TIME_US, whole
from railcheck.inventory.errors import InputError

MAX_PROCESSES = 2**16
_LINES = msgspec.json.Decoder(Line, strict=False)
_PUNCTUATION = b"[], \t\r\n"
_RANK_IN_NAME = re.compile(r"(\d{1,7})-of-(\d{1,7})(?!\d)")
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def recognises(head: bytes) -> bool:
    for text in head[: 2**16].splitlines()[:20]:
        if b'"traceEvents"' in text:
            break
        try:
            _LINES.decode(text.strip(_PUNCTUATION))
        except _UNREADABLE:
            continue
        return True
    return False


class _Reader:
    def __init__(self, path: str, max_spans: int) -> None:
        self.path = path
        self.max_spans = max_spans
        self.labels = Labels(path)
        self.processes: dict[int, Process] = {}
        self.damaged = 0

    def decode(self, text: bytes) -> list[Line]:
        text = text.strip(_PUNCTUATION)
        if b"},\n" in text[:4096] or b"},\r\n" in text[:4096]:
            text = text.replace(b",\n", b"\n").replace(b",\r\n", b"\n")
        try:
            return _LINES.decode_lines(text)
        except _UNREADABLE:
            pass
        lines = []
        for single in text.splitlines():
            try:
                lines += _LINES.decode_lines(single.strip(_PUNCTUATION).decode(errors="replace"))
            except _UNREADABLE:
                self.damaged += 1
                refuse_damage(self.damaged, self.path)
        return lines

    def add(self, lines: list[Line]) -> None:
        events = [line for line in lines if line.ph == "X"]
        if len(events) < len(lines):
            for line in lines:
                if line.ph == "M" and line.name in ("HH", "PR"):
                    self._identify(line)
        count = len(events)
        label = np.fromiter(map(self.labels.__getitem__, map(attrgetter("cat", "name"), events)), int, count)
        start = np.array([event.ts for event in events], np.float64)
        length = np.array([event.dur for event in events], np.float64)
        pid = np.array([event.pid for event in events], np.float64)
        sound = (np.abs(start) < MAX_TIME_US) & (length >= 0) & (length < MAX_TIME_US)
        self.damaged += count - int(sound.sum())
        for owner in np.unique(pid[sound]):
            rows = np.flatnonzero(sound & (pid == owner))
            process = self._process(int(owner))
            process.add(label[rows], start[rows], length[rows], events, rows)
            process.compact(max(self.max_spans // len(self.processes), 1024))

    def _process(self, pid: int) -> Process:
        if pid not in self.processes:
            if len(self.processes) >= MAX_PROCESSES:
                raise InputError(f"more than the limit of {MAX_PROCESSES:,} processes", self.path)
            self.processes[pid] = Process(self.labels)
        return self.processes[pid]

    def _identify(self, line: Line) -> None:
        args: dict[str, Any] = arguments(line)
        process = self._process(line.pid)
        if line.name == "HH" and isinstance(args.get("name"), str):
            process.host = args["name"]
        elif args.get("name") == "rank":
            process.rank = whole(args.get("value"), 2**24)


def read(blocks: Iterator[bytes], path: str, max_spans: int) -> list[RankTrace]:
    reader = _Reader(path, max_spans)
    pending = b""
    for block in blocks:
        text = pending + block
        cut = max(text.rfind(b"\n"), text.rfind(b"\r", -4096)) + 1
        pending = text[cut:]
        refuse_long_record(pending, path)
        reader.add(reader.decode(text[:cut]))
    damaged = reader.damaged
    last = reader.decode(pending)
    cut_off, reader.damaged = reader.damaged > damaged, damaged
    reader.add(last)

    traces = [process.finish(path, pid) for pid, process in reader.processes.items() if process.categories]
    if not traces:
        raise NotATraceError("the trace holds no complete event", path)
    if named := _RANK_IN_NAME.search(PurePath(path).name):
        for trace in traces:
            trace.rank = trace.rank if trace.rank >= 0 else int(named[1])
            trace.world_size = int(named[2])
    if cut_off:
        traces[0].gaps.append(Gap("cut-off", "The trace is cut off, and is used as far as it goes."))
    if reader.damaged:
        traces[0].gaps.append(Gap("damaged-records", f"Unreadable records were skipped: {reader.damaged:,}."))
    return traces
