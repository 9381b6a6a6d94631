"""The HTML report: one file that opens offline."""

from railcheck.reports.html.page import render

__all__ = ["render"]
