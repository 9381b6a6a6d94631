import pytest

from tests.checks.traces.gpu_job import GpuJob


@pytest.fixture
def explain(railcheck, tmp_path):
    """The JSON report on a made-up job or on a path."""

    def run(traces, *options):
        path = traces.write(tmp_path / "job") if isinstance(traces, GpuJob) else traces
        outcome = railcheck("trace", path, "--json", *options)
        assert outcome.status == 0, outcome.stderr
        return outcome.json

    return run
