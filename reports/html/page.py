"""Assembling the page. The verdict and the actions need no script."""

import base64
import hashlib
from importlib.resources import files

import msgspec
from markupsafe import Markup

from railcheck.checks.engine.catalogue import builtin
from railcheck.checks.model.result import Results
from railcheck.reports.coverage import coverage
from railcheck.reports.digest import digest
from railcheck.reports.html.data import page_data
from railcheck.reports.json_document import ascii_only
from railcheck.reports.templating import html_templates

SCRIPTS = ("dom.js", "nodes.js", "findings.js", "charts.js", "main.js")


def render(results: Results) -> str:
    style = _asset("report.css")
    script = '"use strict";\n' + "\n".join(map(_asset, SCRIPTS))
    # With no `<` in it, the data cannot close its element.
    data = ascii_only(msgspec.json.encode(page_data(results))).replace("<", "\\u003c")
    return (
        html_templates()
        .get_template("html/report.html.j2")
        .render(
            run=digest(results),
            results=results,
            checks=builtin().checks,
            coverage=coverage(results),
            policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}",
            style=Markup(style),
            script=Markup(script),
            data=Markup(data),
        )
    )


def _asset(name: str) -> str:
    return (files("railcheck.reports") / "templates" / "html" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
