"""The end of every job: judge a snapshot and write its reports."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from railcheck.audit.store.files import write_atomically
from railcheck.audit.store.runs import ACCEPTANCE_FILES, REPORT_FILES, save_results
from railcheck.audit.workflows.parallel import map_in_order, rare_collections
from railcheck.audit.workflows.progress import Progress, silent
from railcheck.checks.engine.judge import Judge, NodeOutcome
from railcheck.checks.model.result import Results
from railcheck.reports.formats import render


@dataclass(frozen=True)
class Run:
    results: Results
    folder: Path | None


@rare_collections()
def judge_all(judge: Judge, progress: Progress = silent) -> Results:
    names = judge.manifest.nodes

    def outcomes() -> Iterator[NodeOutcome]:
        with progress("Judging", len(names)) as tick:
            for outcome in map_in_order(judge.node, names, judge.parse_subnets):
                tick()
                yield outcome

    return judge.conclude(outcomes())


@rare_collections()
def write_run(folder: Path, results: Results) -> Run:
    save_results(folder, results)
    for name in REPORT_FILES:
        write_atomically(folder / name, render(results, name.rpartition(".")[2]).encode())
    for name, format_name in ACCEPTANCE_FILES.items() if results.profile == "acceptance" else ():
        write_atomically(folder / name, render(results, format_name).encode())
    return Run(results, folder)
