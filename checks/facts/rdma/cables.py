"""Cables and transceivers, from mlxlink, its open twin mstlink, or `ethtool -m`."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache

from msgspec import Struct

from railcheck.checks.facts.rdma.shell import for_linked_netdevs, for_linked_ports
from railcheck.checks.model.command import EACH, Command, Root
from railcheck.checks.model.fact import Unseen, reads
from railcheck.checks.model.snapshot import Outcome, Record
from railcheck.checks.model.usable import usable_text

DARK_DBM = -40.0
GET_A_TOOL = "install NVIDIA MFT (mlxlink) or the mstflint package (mstlink)"

_ADAPTERS = for_linked_ports("""case $(cat "$d/hca_type") in MT*) [ "${p##*/}" = 1 ] && echo "$d";; esac""")
_NETDEVS = for_linked_netdevs('case $n in *.*) ;; *) echo "$n";; esac')


def _unless_installed(*tools: str) -> str:
    """Each read of a module can add lines to the kernel log, so only the best tool reads it."""
    return "".join(f"command -v {tool} >/dev/null && exit 0\n" for tool in tools)


def _reader(name: str, argv: tuple[str, ...], each: str) -> Command:
    return Command(name, argv, timeout_s=20, root=Root.REQUIRED, each=f"{each}\nexit 0", lane="cable")


MLXLINK = _reader("mlxlink", ("mlxlink", "-d", EACH, "-m", "-c"), _ADAPTERS)
MSTLINK = _reader("mstlink", ("mstlink", "-d", EACH, "-m", "-c"), _unless_installed("mlxlink") + _ADAPTERS)
ETHTOOL_MODULE = _reader(
    "ethtool-module", ("ethtool", "-m", EACH), _unless_installed("mlxlink", "mstlink") + _NETDEVS
)


class Cable(Struct, frozen=True, kw_only=True):
    """What its source does not give is empty or None."""

    name: str
    """The adapter, interface or switch port that it was read from."""
    ends: str = ""
    """Both its ends in words, where the source knows them."""
    link_up: bool | None = None
    part_number: str = ""
    serial: str = ""
    passive_copper: bool = False
    length_m: float | None = None
    """None for a transceiver with a separate fibre, which knows only its reach."""
    lane_gbps: float | None = None
    raw_ber: float | None = None
    """Before error correction."""
    effective_ber: float | None = None
    """After error correction."""
    symbol_ber: float | None = None
    """After the link's own retransmission as well."""
    rx_dbm: tuple[float, ...] = ()
    rx_alarm_dbm: float | None = None
    rx_warning_dbm: float | None = None
    advice: str = ""
    """The firmware's own diagnosis, if it has one."""
    lines: dict[str, list[str]] = {}
    """Evidence, under `ber`, `power`, `length` and `advice`."""


class Cables(Struct, frozen=True):
    cables: list[Cable]
    gaps: list[tuple[str | None, str]] = []
    """What was not seen: the device if it is known, and the cause."""


_NUMBER = re.compile(r"[-+]?(?:\d{1,20}(?:\.\d{1,20})?(?:[eE][-+]?\d{1,3})?|inf)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LANE_GBPS = {"XDR": 200, "NDR": 100, "HDR": 50, "EDR": 25, "FDR": 14, "QDR": 10}
_MLXLINK_HEAD = re.compile(r"^[ \t]{0,8}Operational Info[ \t]{0,80}\n[ \t]{0,8}-{8}", re.MULTILINE)
_MLXLINK_TYPED = re.compile(r"(?:mlx|mst)link [^\n]{0,80}?(?:-d|--device)[ =]{1,8}([\w./:-]{1,64})")
_ETHTOOL_HEAD = re.compile(r"^[ \t]{0,16}Identifier {8,64}: 0x[0-9a-f]{2} \(", re.MULTILINE)
_ETHTOOL_TYPED = re.compile(r"ethtool {1,8}(?:-m|--module-info|--dump-module-eeprom) {1,8}([\w.-]{1,32})")


@lru_cache(maxsize=4096)
def number(text: str) -> float | None:
    """The number that a value starts with."""
    match = _NUMBER.match(text)
    return float(match[0]) if match else None


@lru_cache(maxsize=64)
def lane_gbps_in(speed: str, lanes: float | None) -> float | None:
    named = next((gbps for name, gbps in _LANE_GBPS.items() if name in speed), None)
    total = number(speed)
    return named or (total / lanes if total and lanes else None)


def _rows(keys: str) -> re.Pattern[str]:
    return re.compile(rf"\n[ \t]{{0,16}}(({keys}) {{0,64}}: ?(.*))")


_MLXLINK_ROWS = _rows(
    r"State|Physical state|Speed|Width|Status Opcode|Recommendation|Cable T\w{3,9}|Vendor \w{4,6} Number"
    r"|Transfer Distance \[m\]|Rx Power Current \[dBm\]|Symbol BER|Effective Physical BER|Raw Physical BER"
)
_ETHTOOL_ROWS = _rows(
    r"Connector|Vendor [PS]N|Transmitter technology|Transceiver type|Length \(Copper[ \w]{0,24}\)"
    r"|Cable assembly length|Receiver signal average optical power|Rcvr signal avg optical power ?\(\w+ \d\)"
    r"|Laser rx power low \w{5,7} threshold"
)


class _Fields:
    """`key : value` lines. The first of each key stands."""

    def __init__(self, rows: re.Pattern[str], text: str) -> None:
        found: list[tuple[str, str, str]] = rows.findall(text)[::-1]
        self._lines = {key: line for line, key, _ in found}
        self._values = {key: value.strip() for _, key, value in found if not value.startswith("N/A")}

    def __getitem__(self, key: str) -> str:
        return self._values.get(key, "")

    def starting(self, *prefixes: str) -> list[str]:
        return [key for key in reversed(self._lines) if key.startswith(prefixes)]

    def lines(self, *keys: str) -> list[str]:
        return [self._lines[key] for key in keys if key in self._lines]


def _from_mlxlink(name: str, text: str) -> Cable:
    fields = _Fields(_MLXLINK_ROWS, text)
    lanes = number(fields["Width"])
    powers, _, limits = fields["Rx Power Current [dBm]"].partition("[")
    rx_dbm = [dbm for each in powers.split(",") if (dbm := number(each.strip())) is not None]
    kind, passive = fields["Cable Type"], fields["Cable Type"].startswith("Passive")
    separable = "Optical Module" in kind or "separated" in kind
    copper = passive or "Copper" in fields["Cable Technology"]
    return Cable(
        name=name,
        link_up=fields["State"] == "Active" or fields["Physical state"] == "LinkUp",
        part_number=fields["Vendor Part Number"],
        serial=fields["Vendor Serial Number"],
        passive_copper=passive,
        length_m=None if separable else number(fields["Transfer Distance [m]"]) or None,
        lane_gbps=lane_gbps_in(fields["Speed"], lanes),
        raw_ber=number(fields["Raw Physical BER"]),
        effective_ber=number(fields["Effective Physical BER"]),
        symbol_ber=number(fields["Symbol BER"]),
        rx_dbm=() if copper else tuple(rx_dbm[: int(min(lanes, 8)) if lanes else None]),
        rx_alarm_dbm=number(limits),
        advice="" if fields["Status Opcode"] in ("", "0") else fields["Recommendation"],
        lines={
            "ber": fields.lines("Symbol BER", "Effective Physical BER", "Raw Physical BER"),
            "power": fields.lines("Rx Power Current [dBm]"),
            "length": fields.lines("Speed", "Cable Type", "Transfer Distance [m]"),
            "advice": fields.lines("State", "Status Opcode", "Recommendation"),
        },
    )


def _from_ethtool(name: str, text: str) -> Cable:
    fields = _Fields(_ETHTOOL_ROWS, text)

    def dbm(key: str) -> float | None:
        value = number(fields[key].rpartition("/ ")[2]) if fields[key].endswith("dBm") else None
        return None if value is None else max(value, DARK_DBM)

    power_keys = fields.starting("Rcvr signal", "Receiver signal")
    limit_keys = "Laser rx power low alarm threshold", "Laser rx power low warning threshold"
    length_keys = fields.starting("Length (Copper", "Cable assembly length")
    technology = f"{fields['Transmitter technology']} {fields['Transceiver type']}".lower()
    copper = "copper" in technology or "passive cable" in technology
    separable = not re.search("No separable|Copper pigtail|Optical pigtail", fields["Connector"])
    return Cable(
        name=name,
        part_number=fields["Vendor PN"],
        serial=fields["Vendor SN"],
        passive_copper=copper and "active" not in technology,
        length_m=None
        if (separable and not copper) or not length_keys
        else number(fields[length_keys[0]]) or None,
        rx_dbm=() if copper else tuple(each for each in map(dbm, power_keys) if each is not None),
        rx_alarm_dbm=dbm(limit_keys[0]),
        rx_warning_dbm=dbm(limit_keys[1]),
        lines={
            "power": fields.lines(*power_keys, *limit_keys),
            "length": fields.lines("Transmitter technology", *length_keys),
        },
    )


def _sections(
    record: Record, text: str, head: re.Pattern[str], typed: re.Pattern[str]
) -> Iterator[tuple[str, str]]:
    """Each device's part of the text. The tools do not print its name, but a pasted prompt may."""
    if record.argument:
        if head.search(text):
            yield record.argument, text
        return
    starts = [match.start() for match in head.finditer(text)]
    for count, (before, start, end) in enumerate(
        zip([0, *starts], starts, [*starts[1:], None], strict=False)
    ):
        names = [each for each in typed.findall(text, before, start) if not each.endswith("_")]
        place = f"{record.origin.rpartition('/')[2]} cable {count + 1}".strip()
        yield names[-1] if names else place, text[start:end]


def _read(
    command: Command,
    records: list[Record],
    head: re.Pattern[str],
    typed: re.Pattern[str],
    parse: Callable[[str, str], Cable],
) -> Cables:
    found = Cables([])
    for record in records:
        if record.outcome is Outcome.NO_TOOL or (
            record.outcome is Outcome.FINISHED and not (record.argument or record.stdout)
        ):
            continue
        try:
            text = usable_text(command, record)
        except Unseen as cause:
            found.gaps.append((record.argument or None, cause.cause))
            continue
        text = _COLOUR.sub("", text) if "\x1b" in text else text
        cables = [parse(*section) for section in _sections(record, text, head, typed)]
        for cable in cables:
            if cable.raw_ber is not None or cable.rx_dbm or cable.length_m or cable.advice:
                found.cables.append(cable)
            else:
                found.gaps.append(
                    (cable.name, f"{command.argv[0]} gave no error rate, optical power or length")
                )
        if not cables:
            found.gaps.append((record.argument or None, f"the output of {command.argv[0]} is unrecognised"))
    if not found.cables and not found.gaps:
        raise Unseen(f"no cable was read: {GET_A_TOOL}")
    return found


@reads(MLXLINK, recognise=_MLXLINK_HEAD.search)
def mlxlink(records: list[Record]) -> Cables:
    return _read(MLXLINK, records, _MLXLINK_HEAD, _MLXLINK_TYPED, _from_mlxlink)


@reads(MSTLINK)
def mstlink(records: list[Record]) -> Cables:
    return _read(MSTLINK, records, _MLXLINK_HEAD, _MLXLINK_TYPED, _from_mlxlink)


@reads(ETHTOOL_MODULE, recognise=_ETHTOOL_HEAD.search)
def ethtool_module(records: list[Record]) -> Cables:
    return _read(ETHTOOL_MODULE, records, _ETHTOOL_HEAD, _ETHTOOL_TYPED, _from_ethtool)
