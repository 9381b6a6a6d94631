"""One name for each communication operation, however a library spells it."""

import re
from functools import lru_cache

# Longer names first: "allreduce" holds "reduce", and NCCL's barrier is an "all_reduce_barrier".
_SPELLINGS = {
    "barrier": "barrier",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "bcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "sendrecv": "send_recv",
    "send": "send",
    "recv": "recv",
}

# No rank can leave one of these before the last has entered.
SYNCHRONISING = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")
COLLECTIVES = (*SYNCHRONISING, "broadcast", "reduce", "gather", "scatter")
POINT_TO_POINT = ("send", "recv", "send_recv")
OTHER = "other"

_ELEMENT_BYTES = {
    1: "byte char bool signedchar unsignedchar int8 uint8",
    2: "half bfloat16 short shortint float16 int16",
    4: "float int float32 int32",
    8: "double long longint longlong float64 int64 complexfloat",
    16: "complexdouble",
}
_BYTES_OF = {name: size for size, names in _ELEMENT_BYTES.items() for name in names.split()}


@lru_cache(maxsize=4096)
def operation(name: str) -> str:
    letters = re.sub("[^a-z]", "", name.partition("(")[0].lower())
    return next((op for spelling, op in _SPELLINGS.items() if spelling in letters), OTHER)


@lru_cache(maxsize=256)
def element_bytes(dtype: str) -> int | None:
    name = re.sub("[^a-z0-9]", "", dtype.lower().replace("c10::", "").replace("torch.", ""))
    return 1 if name.startswith("float8") else _BYTES_OF.get(name)
