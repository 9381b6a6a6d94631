"""JSON that is safe to print on a terminal."""

import re

import msgspec

# JSON escapes the C0 controls only; a terminal also obeys these.
_STILL_RAW = re.compile("[\x7f-\U0010ffff]+")


def render(document: object) -> str:
    return ascii_only(msgspec.json.format(msgspec.json.encode(document), indent=1)) + "\n"


def ascii_only(encoded: bytes) -> str:
    return _STILL_RAW.sub(_escaped, encoded.decode())


def _escaped(match: re.Match[str]) -> str:
    units = match[0].encode("utf-16-be").hex()
    return "".join(f"\\u{units[start : start + 4]}" for start in range(0, len(units), 4))
