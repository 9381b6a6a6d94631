"""The nine ways to cut the cost of communication.

None changes who talks to whom or what a collective means, and none drops a synchronisation.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Strategy:
    name: str
    description: str
    sources: tuple[str, ...]
    needs_rebuild: bool = False  # A change to the application's code counts.
    needs_admin: bool = False


NON_BLOCKING = Strategy(
    "Non-blocking overlap",
    "Start each transfer as soon as its data is ready (async_op=True, isend and irecv, MPI_I calls), "
    "and wait for it just before its result is used.",
    (
        "https://docs.nvidia.com/megatron-core/developer-guide/latest/apidocs/core/"
        "core.distributed.distributed_data_parallel.html",
    ),
    needs_rebuild=True,
)
AGGREGATION = Strategy(
    "Message aggregation",
    "Pack small tensors for the same group and operation into one buffer; with DDP, raise bucket_cap_mb.",
    ("https://github.com/pytorch/pytorch/issues/118421",),
    needs_rebuild=True,
)
ALGORITHM = Strategy(
    "Collective algorithm",
    "Choose the algorithm for each collective and size with `railcheck tune`, and load it as a tuner file "
    "or MPI rules. Do not force one algorithm on all collectives.",
    (
        "https://github.com/NVIDIA/nccl/blob/3ea7eedf3b9b94f1d9f99f4e55536dfcbd23c1ca/ext-tuner/example/README.md",
    ),
)
EAGER_LIMIT = Strategy(
    "Eager/rendezvous threshold",
    "Sweep the threshold (UCX_RNDV_THRESH, or the MPI library's eager limit) across the job's commonest "
    "sizes. Eager sends skip a handshake, but take buffer memory at the receiver.",
    ("https://docs.rapids.ai/api/ucxx/0.52/_sources/configuration.rst.txt",),
)
TRANSPORT = Strategy(
    "Transport",
    "Check that traffic takes RDMA, not sockets. Keep the memory registration cache on (mpi_leave_pinned), "
    "reuse buffers, and register them ahead (ncclCommRegister, on every rank of the group).",
    (
        "https://docs.nvidia.com/deeplearning/nccl/archives/nccl_2205/user-guide/docs/usage/bufferreg.html",
        "https://github.com/open-mpi/ompi/blob/0452f30c2e8c9d8ebc2742fcd346f1874d7c0a3d/opal/runtime/opal_params.c",
    ),
    needs_rebuild=True,
)
PLACEMENT = Strategy(
    "Rank placement",
    "Keep the ranks that exchange most on one node or under one switch, and off weak links. "
    "Ranks keep their numbers and partners.",
    ("https://manpages.ubuntu.com/manpages/jammy/man5/topology.conf.5.html",),
)
NETWORK = Strategy(
    "Network tuning",
    "Spread traffic over more paths (NCCL_IB_QPS_PER_CONNECTION), and have routing and congestion "
    "checked with `railcheck audit`.",
    ("https://docs.nvidia.com/deeplearning/nccl/archives/nccl_2162/user-guide/docs/env.html",),
    needs_admin=True,
)
COLLECTIVE_IO = Strategy(
    "Collective I/O buffers",
    "Size MPI-IO's aggregators and buffers (cb_nodes, cb_buffer_size) to the file's stripes. Cray MPICH "
    "ignores cb_nodes and needs CRAY_CB_NODES_MULTIPLIER (the hint cray_cb_nodes_multiplier in "
    "MPICH_MPIIO_HINTS).",
    ("https://github.com/ARCHER2-HPC/archer2-docs/blob/main/docs/user-guide/io.md",),
)
COMPUTE_OVERLAP = Strategy(
    "Compute/communication overlap",
    "Order the work so that compute runs beside collectives and host copies do not: define layers in the "
    "order they run, so that gradient buckets fill early, and prefetch between collectives.",
    ("https://github.com/pytorch/tutorials/blob/main/recipes_source/recipes/tuning_guide.py",),
    needs_rebuild=True,
)
