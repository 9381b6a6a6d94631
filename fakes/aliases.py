"""Stand-ins for identifiers. The same identifier gets the same stand-in in every spelling."""

import ipaddress
import re
from collections.abc import Callable, Iterable

_HEX = "[0-9a-fA-F]"
_NOT_GUIDS = ("0000", "ffff", "fe80", "fec0")
_IPV4_IN_GID = "0" * 20 + "ffff"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"

_SHAPES = {
    "uuid": rf"(?<!{_HEX}){_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}(?!{_HEX})",
    "gid": rf"(?<![\w])(?:{_HEX}{{4}}:){{7}}{_HEX}{{4}}(?![\w:])",
    "ipv6": rf"(?<![\w])(?:fe80|f[cd]{_HEX}{{2}}|2{_HEX}{{3}})(?::{_HEX}{{0,4}}){{2,7}}(?![\w:.])",
    "guid": (
        rf"(?<![\w])(?:{_HEX}{{4}}:){{3}}{_HEX}{{4}}(?![\w:])"
        rf"|(?<![\w-])(?:{_HEX}{{2}}[-:]){{7}}{_HEX}{{2}}(?![\w:-])"
        rf"|(?<=0x){_HEX}{{13,16}}(?!\w)|(?<=\(){_HEX}{{13,16}}(?=\))|(?<=[HSR]-){_HEX}{{16}}(?!\w)"
        rf"|(?<![0-9a-zA-Z])(?=\d*[a-fA-F]){_HEX}{{16}}(?!\w)"
    ),
    "mac": rf"(?<![\w])(?:{_HEX}{{2}}:){{5}}{_HEX}{{2}}(?![\w:])",
    "ipv4": rf"(?<![\w.-])(?:{_OCTET}\.){{3}}{_OCTET}(?![\w-]|\.\d)",
}
# NUMA nodes have names such as node1 too.
_WORD = re.compile(r"(?<![\w-])(?<!/node/)[A-Za-z0-9](?:[\w.-]*\w)?")
_IDENTIFIER = re.compile("|".join(f"(?P<{name}>{shape})" for name, shape in _SHAPES.items()))


class Aliases:
    def __init__(self, hosts: Iterable[str], serials: Iterable[str]) -> None:
        """Shapes give away GUIDs and addresses; host names and serials must be listed."""
        names = list(dict.fromkeys(map(_short, hosts)))
        digits = max(3, len(str(len(names))))
        self._hosts = {name: f"host{number:0{digits}d}" for number, name in enumerate(names, 1)}
        self._serials = {each: f"SN{number:08d}" for number, each in enumerate(dict.fromkeys(serials), 1)}
        self._numbers: dict[tuple[str, str], int] = {}
        self._replace: dict[str, Callable[[str], str]] = {name: getattr(self, f"_{name}") for name in _SHAPES}

    def host(self, name: str) -> str:
        return self._hosts.get(_short(name)) or self.text(name)

    def text(self, text: str) -> str:
        named = _WORD.sub(lambda match: self._word(match[0]), text)
        return _IDENTIFIER.sub(lambda match: self._replace[str(match.lastgroup)](match[0]), named)

    def _number(self, kind: str, value: str, digits: int) -> str:
        return f"{self._numbers.setdefault((kind, value), len(self._numbers) + 1):0{digits}x}"[-digits:]

    def _word(self, word: str) -> str:
        if alias := self._serials.get(word) or self._hosts.get(_short(word)):
            return alias
        # A host name may lead a longer word, as in gpu001-ib0 or gpu001_mlx5_0.
        for separator in reversed(list(re.finditer("[-_]", word[:80]))):
            if alias := self._hosts.get(word[: separator.start()]):
                return alias + word[separator.start() :]
        return word

    def _uuid(self, text: str) -> str:
        return _respelt(text, self._number("uuid", _digits(text), 32))

    def _guid(self, text: str) -> str:
        digits = _digits(text)
        return _respelt(text, self._guid_digits(digits.zfill(16))[-len(digits) :])

    def _guid_digits(self, digits: str) -> str:
        """Keeps the maker's prefix, and the last byte, which tells one adapter's ports apart."""
        if digits.startswith(_NOT_GUIDS):
            return digits
        return digits[:6] + self._number("guid", digits[:14], 8) + digits[14:]

    def _gid(self, text: str) -> str:
        return _respelt(text, self._gid_digits(_digits(text)))

    def _gid_digits(self, digits: str) -> str:
        if digits.startswith(_IPV4_IN_GID):
            address = self._ipv4(str(ipaddress.IPv4Address(int(digits[24:], 16))))
            return _IPV4_IN_GID + ipaddress.IPv4Address(address).packed.hex()
        prefix = digits[:16]
        if not prefix.startswith(_NOT_GUIDS):
            prefix = "20010db8" + self._number("prefix", prefix, 8)
        return prefix + self._guid_digits(digits[16:])

    def _ipv6(self, text: str) -> str:
        try:
            digits = ipaddress.IPv6Address(text).packed.hex()
        except ValueError:
            return self._guid(text) if len(_digits(text)) == 16 else text
        return str(ipaddress.IPv6Address(int(self._gid_digits(digits), 16)))

    def _mac(self, text: str) -> str:
        digits = _digits(text)
        return (
            text if digits.startswith(_NOT_GUIDS) else _respelt(text, "02" + self._number("mac", digits, 10))
        )

    def _ipv4(self, text: str) -> str:
        """Addresses that shared a /24 still do."""
        network, _, last = text.rpartition(".")
        if text.startswith(("0.", "127.", "255.")):
            return text
        high, low = bytes.fromhex(self._number("network", network, 4))
        return f"10.{high}.{low}.{last}"


def _short(name: str) -> str:
    return name if re.fullmatch(r"[\d.]+", name) else name.partition(".")[0]


def _digits(text: str) -> str:
    return re.sub("[-:]", "", text).lower()


def _respelt(original: str, digits: str) -> str:
    """These digits with the original's separators and letter case."""
    supply = iter(digits.upper() if original.isupper() else digits)
    return "".join(each if each in "-:" else next(supply) for each in original)
