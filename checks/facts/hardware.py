"""What makes two nodes peers."""

from collections import Counter

from msgspec import Struct

from railcheck.checks.facts.platform import Platform
from railcheck.checks.facts.presence import Presence
from railcheck.checks.model.fact import derives


class Hardware(Struct, frozen=True):
    """Models, never counts: a node that lost a GPU must stay among its peers."""

    product: str
    cpu: str
    gpu_device: str

    def __str__(self) -> str:
        gpu = f"GPU {self.gpu_device}" if self.gpu_device else "no GPU"
        return ", ".join(filter(None, (self.product, self.cpu, gpu)))


@derives
def hardware(platform: Platform, bus: Presence) -> Hardware:
    commonest = Counter(bus.gpus.values()).most_common(1)
    return Hardware(
        product=f"{platform.vendor} {platform.product}".strip(),
        cpu=platform.cpu or platform.arch,
        gpu_device=commonest[0][0] if commonest else "",
    )
