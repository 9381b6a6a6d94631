"""Masking the secrets in saved output, which is stored whole. Every line keeps its number."""

import re

MASK = "***"

# Each pattern starts at the telling word, not at the start of a name, which keeps the search linear.
_ASSIGNED = re.compile(
    r"((?:passw(?:or)?d|passphrase|[_.-]pass(?!through)|pwd|rootpw|secret|token|credential|auth|(?<![a-z])key|apikey)"
    r"[\w.-]{0,40}=)(?:\"[^\"\n]{0,4000}\"|'[^'\n]{0,4000}'|\S+)",
    re.IGNORECASE,
)
_FABRIC_KEY = re.compile(r"(_key(?:_seed)?[ \t]{1,64}|[Mm]_?[Kk]ey:?\.{1,64})(?:0x[0-9a-fA-F]+|\d+)")
_URL_LOGIN = re.compile(r"(://)[^\s/@]{1,500}(?=@)")
_PRIVATE_KEY = re.compile(r"(PRIVATE KEY-----\n)((?:[\w+/=:, -]{0,200}\n){1,200}?)(?=-----END)")

_ENVIRONMENT = re.compile(r"^(?:export |declare -x )?(?:PATH|HOME)=", re.MULTILINE)
_FOREIGN_VARIABLE = re.compile(
    r"^([ \t]{0,40}(?:export |declare -x )?(?!NCCL_|UCX_|BOOT_IMAGE=)[A-Za-z_]\w{0,200}=).+", re.MULTILINE
)


def without_secrets(text: str) -> str:
    """In an environment no name tells a secret, so only the variables that are judged keep their values."""
    if "=" in text:
        text = _ASSIGNED.sub(rf"\1{MASK}", text)
        text = _FOREIGN_VARIABLE.sub(rf"\1{MASK}", text) if _ENVIRONMENT.search(text) else text
    text = _PRIVATE_KEY.sub(lambda key: key[1] + f"{MASK}\n" * key[2].count("\n"), text)
    text = _FABRIC_KEY.sub(rf"\1{MASK}", text) if "key" in text or "Key" in text else text
    return _URL_LOGIN.sub(rf"\1{MASK}", text)
