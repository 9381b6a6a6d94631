import re

import pytest

from tests.checks.traces.gpu_job import GpuJob

HOSTILE = "[red]\x1b[2J<script>alert(1)</script>"
COLUMNS = ("Strategy", "Description", "App Impact %", "System Impact %", "Weighted Score")


@pytest.fixture
def traces(tmp_path):
    job = GpuJob(3, [HOSTILE] * 3)
    for _ in job.steps(4):
        job.compute(5000)
        job.compute(5000, [1], HOSTILE)
        with job.region(HOSTILE):
            job.collective(400)
    return job.write(tmp_path / "job")


def test_the_terminal_report(railcheck, traces):
    outcome = railcheck("trace", traces, "--steps", "--baseline", traces)
    assert outcome.status == 0
    assert "straggler: rank 1, 20.0 ms, 48% of wall time" in outcome.stdout
    assert "Rank 2, by step" in outcome.stdout
    assert "\x1b" not in outcome.stdout
    assert "[red]" in outcome.stdout
    timeline = dict(re.findall(r"^ +(\d) ([#wt.]{72})$", outcome.stdout, re.M))
    assert {rank: "w" in cells for rank, cells in timeline.items()} == {"0": True, "1": False, "2": True}


def test_the_page_stands_alone_and_keeps_text_as_text(railcheck, traces, tmp_path):
    page = tmp_path / "page.html"
    assert railcheck("trace", traces, "--html", page, "--json", "--baseline", traces).json["findings"]
    html = page.read_text()
    assert re.findall(r'aria-label="Timeline of rank (\d)"', html) == ["0", "1", "2"]
    assert all(f">{column}</th>" in html for column in COLUMNS)
    assert "&lt;script&gt;" in html
    assert not re.search(r"<script|<link|src=|url\(|\x1b", html)
