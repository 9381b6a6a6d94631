"""What a profile promises about the software stack."""

from typing import Annotated

from pydantic import StringConstraints

from railcheck.inventory.section import Section

NodePath = Annotated[str, StringConstraints(pattern=r"^/[^\x00-\x1f]*$")]
"""An absolute path on the nodes."""


class StackContract(Section):
    driver: str | None = None
    """The NVIDIA driver's version or its first parts, in quotes, such as `"570"`."""
    cuda: str | None = None
    """The same for the CUDA toolkit in /usr/local/cuda, such as `"12.8"`."""
    nccl: str | None = None
    """The same for the system's NCCL, such as `"2.25"`."""
    binaries: tuple[NodePath, ...] = ()
    """Programs whose shared libraries must resolve, by absolute path."""
    library_folders: tuple[NodePath, ...] = ()
    """Folders whose libibverbs, libnccl or libmpi is meant to replace the system's."""
    nccl_logs: tuple[NodePath, ...] = ()
    """Where jobs write their `NCCL_DEBUG=INFO` output, as absolute paths with wildcards."""
