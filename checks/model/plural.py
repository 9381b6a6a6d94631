"""A count with its noun."""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """`1 node`, `2 nodes`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
