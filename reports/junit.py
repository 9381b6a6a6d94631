"""Results as JUnit XML: a suite for each node, a case for each result."""

from collections import Counter
from xml.sax.saxutils import escape, quoteattr

from railcheck.checks.model.result import Result, Results, Status
from railcheck.reports.text import printable


def render(results: Results) -> str:
    by_node: dict[str, list[Result]] = {}
    for result in results.results:
        by_node.setdefault(result.node, []).append(result)
    lines = ['<?xml version="1.0" encoding="UTF-8"?>']
    lines.append(f'<testsuites name="railcheck ({results.source})" {_counts(results.results, results)}>')
    stamp = f"{results.created:%Y-%m-%dT%H:%M:%S}"
    for node, own in by_node.items():
        lines.append(f' <testsuite name={_attribute(node)} timestamp="{stamp}" {_counts(own, results)}>')
        lines += (_case(each, _element(each, results)) for each in own)
        lines.append(" </testsuite>")
    return "\n".join([*lines, "</testsuites>", ""])


def _element(result: Result, results: Results) -> str | None:
    """What was not seen is an error, so that no CI server shows it as green."""
    if result.waived or result.status is Status.SKIP:
        return "skipped"
    if result.status is Status.WARN:
        return "failure" if results.fail_on == "warn" else "system-out"
    return {Status.FAIL: "failure", Status.UNKNOWN: "error"}.get(result.status)


def _counts(some: list[Result], results: Results) -> str:
    counts = Counter(_element(each, results) for each in some)
    failures, errors, skipped = counts["failure"], counts["error"], counts["skipped"]
    return f'tests="{len(some)}" failures="{failures}" errors="{errors}" skipped="{skipped}"'


def _case(result: Result, element: str | None) -> str:
    name = f"{result.check} {result.component or ''}".strip()
    opening = f"  <testcase classname={_attribute(result.node)} name={_attribute(name)}"
    if element is None:
        return f"{opening}/>"
    message = f"waived: {result.waiver}; {result.message}" if result.waived else result.message
    body = [f"{result.status.value}: {message}", *(each.text for each in result.evidence), result.fix]
    text = "\n".join(escape(printable(line)) for line in body if line)
    attributes = "" if element == "system-out" else f" message={_attribute(message)}"
    return f"{opening}><{element}{attributes}>{text}</{element}></testcase>"


def _attribute(text: str) -> str:
    return quoteattr(printable(text))
