import csv
import io

import pytest
from defusedxml import ElementTree

from railcheck.checks.model.snapshot import Failure
from railcheck.fakes.sim.cluster import Cluster
from railcheck.fakes.sim.simulator import plant
from railcheck.reports.csv_table import table
from railcheck.reports.formats import render
from tests.judging import judge_cluster
from tests.reports.hostile import hostile_results


@pytest.fixture(scope="module")
def results():
    cluster = Cluster(4, "cpu-rdma")
    plant(cluster.machines[0], "powersave-governor")
    cluster.machines[1].failure = Failure("refused", "connection refused")
    return judge_cluster(cluster)


def test_csv_has_a_row_for_each_result(results):
    rows = list(csv.DictReader(io.StringIO(render(results, "csv"))))
    assert len(rows) == len(results.results)
    (warning,) = (row for row in rows if row["status"] == "warn")
    assert (warning["node"], warning["observed"], warning["expected"]) == (
        "cpu001",
        "powersave",
        "performance",
    )


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\t=1"])
def test_no_cell_starts_a_formula(text):
    assert table(["a"], [[text]]).split("\n")[1].startswith("\"'")


def test_a_negative_number_stays_a_number():
    assert table(["a"], [[-3.5]]) == '"a"\n"-3.5"\n'


def test_junit_fails_failures_and_errs_on_the_unseen(results):
    root = ElementTree.fromstring(render(results, "junit"))
    assert [case.get("classname") for case in root.iterfind(".//testcase[failure]")] == ["cpu002"]
    assert int(root.get("errors")) == len(root.findall(".//error")) > 0
    assert int(root.get("tests")) == len(results.results)
    assert "powersave" in root.find(".//system-out").text


def test_junit_stays_well_formed():
    root = ElementTree.fromstring(render(hostile_results(), "junit"))
    assert root.find(".//img") is None
    assert any("<img" in suite.get("name") for suite in root)
