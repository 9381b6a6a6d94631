import re
import subprocess
from pathlib import Path

from railcheck.reports.formats import render
from tests.lab import require_tool
from tests.lab.series import results_of, said
from tests.reports.hostile import hostile_results

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


def promtool(*arguments, text=""):
    done = subprocess.run([require_tool("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_metrics_whatever_nodes_are_called():
    promtool("check", "metrics", text=render(hostile_results(), "prometheus"))


def test_metrics_count_what_is_not_waived():
    run = results_of(0, said("fail", drain=True), said("fail", node="n2", waived=True))
    assert {
        'railcheck_verdict{source="live",verdict="fail"} 1',
        'railcheck_check_results{source="live",check="pcie.link",status="fail"} 1',
        'railcheck_node_results{source="live",node="n2",status="fail"} 0',
        'railcheck_node_drain_advised{source="live",node="n1"} 1',
        'railcheck_last_run_timestamp_seconds{source="live"} 1772323200',
    } <= set(render(run, "prometheus").splitlines())


def test_the_alert_rules_pass_their_tests_and_use_metrics_that_exist():
    promtool("check", "rules", EXAMPLES / "alerts.yml")
    promtool("test", "rules", EXAMPLES / "alerts_test.yml")
    used, written = (
        set(re.findall(r"railcheck_\w+", text))
        for text in ((EXAMPLES / "alerts.yml").read_text(), render(results_of(0), "prometheus"))
    )
    assert used <= written
