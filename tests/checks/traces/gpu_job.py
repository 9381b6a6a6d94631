"""Made-up GPU jobs, written in the PyTorch profiler's format, for faults that need a GPU to happen."""

import json
from contextlib import contextmanager
from itertools import count

MIB = 2**20


class GpuJob:
    """Each rank has a clock, `now`, that its work moves on."""

    def __init__(self, ranks, hosts=None):
        self.ranks = range(ranks)
        self.hosts = hosts or [f"gpu{rank:02}" for rank in self.ranks]
        self.now = [0.0] * ranks
        self.events = [[] for _ in self.ranks]
        self._correlations = count(1)

    def _event(self, rank, category, name, start, length, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": start, "dur": length}
        self.events[rank].append(event | {"args": args})

    def _on_gpu(self, rank, category, name, length, **args):
        correlation = next(self._correlations)
        self._event(rank, "cuda_runtime", "cudaLaunchKernel", self.now[rank], 1, correlation=correlation)
        self._event(
            rank, category, name, self.now[rank], length, correlation=correlation, device=rank, **args
        )

    def steps(self, number):
        """One more runs than is asked for, as the reader leaves the last one out."""
        for step in range(number + 1):
            with self.region(f"ProfilerStep#{step}"):
                yield step

    @contextmanager
    def region(self, name, ranks=None):
        began = list(self.now)
        yield
        for rank in ranks or self.ranks:
            self._event(rank, "user_annotation", name, began[rank], self.now[rank] - began[rank])

    def compute(self, length, ranks=None, name="gemm"):
        for rank in ranks or self.ranks:
            self._on_gpu(rank, "kernel", name, length)
            self.now[rank] += length

    def pause(self, length, name, ranks=None):
        with self.region(name, ranks):
            for rank in ranks or self.ranks:
                self.now[rank] += length

    def copy(self, length, ranks=None, blocking=False):
        for rank in ranks or self.ranks:
            self._on_gpu(rank, "gpu_memcpy", "Memcpy HtoD (Pageable -> Device)", length)
            self.now[rank] += length * blocking

    def allocate(self, total):
        for rank in self.ranks:
            args = {"Total Allocated": total, "Device Type": 1}
            self.events[rank].append({"ph": "i", "name": "[memory]", "ts": self.now[rank], "args": args})

    def collective(self, transfer, op="allreduce", size=16 * MIB, ranks=None, hidden=False):
        ranks = list(ranks or self.ranks)
        end = max(self.now[rank] for rank in ranks) + transfer
        group = {"Process Group Name": "0", "Process Group Ranks": str(ranks), "Group size": len(ranks)}
        for rank in ranks:
            self._call(rank, op, size, end, group)
            if hidden:
                self._on_gpu(rank, "kernel", "gemm", end - self.now[rank])
            self.now[rank] = end

    def send(self, source, destination, transfer, size=MIB):
        end = max(self.now[source], self.now[destination]) + transfer
        self._call(source, "send", size, end, {"Dst Rank": destination})
        self._call(destination, "recv", size, end, {"Src Rank": source})
        self.now[source] = self.now[destination] = end

    def _call(self, rank, op, size, end, more):
        args = {"Collective name": op, "In msg nelems": size // 4, "dtype": "Float"} | more
        self._on_gpu(rank, "kernel", "ncclDevKernel_Generic(ncclDevKernelArgs)", end - self.now[rank], **args)

    def write(self, folder, skew_us=None):
        folder.mkdir(exist_ok=True)
        for rank in self.ranks:
            ahead = 1e9 + (skew_us[rank] if skew_us else 0)
            document = {
                "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": len(self.ranks)},
                "host_name": self.hosts[rank],
                "traceEvents": [event | {"ts": event["ts"] + ahead} for event in self.events[rank]],
            }
            (folder / f"rank{rank}.json").write_text(json.dumps(document))
        return folder


def data_parallel(steps=6, late_us=0, late_rank=2, hosts=None):
    job = GpuJob(4, hosts)
    for _ in job.steps(steps):
        job.compute(10_000)
        if late_us:
            job.compute(late_us, [late_rank], "slow_kernel")
        with job.region("backward"):
            job.collective(500)
    return job


def pipeline(stage_us=(1000,) * 4, transfer_us=(50,) * 3, hosts=None):
    job = GpuJob(4, hosts)
    for _ in job.steps(5):
        for _ in range(8):
            for rank in job.ranks:
                job.compute(stage_us[rank], [rank])
                if rank < 3:
                    job.send(rank, rank + 1, transfer_us[rank])
        job.collective(10, "barrier")
    return job
