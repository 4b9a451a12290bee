"""Measures groups of rows, and writes each group's table into the page."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import plot
import report
import verbs
from rows import Catalogue
from sampling import Result, Row, Run, RunFailed, output_of, sample
from survey import Findings, Survey

GROUPS = ["floor", "shm", "tcp", "ucx", "mpi", "patterns", "one-sided", "application"]
GROUPS += ["scaling", "rails", "delay", "trigger", "sizes", "verbs"]


class Bench:
    def __init__(self, catalogue: Catalogue, page: Path, turns: int) -> None:
        self.catalogue, self.page, self.turns = catalogue, page, turns
        self.missed: list[str] = []
        self.failed: list[str] = []

    def note_failure(self, place: str, run: Run, failure: RunFailed | None) -> None:
        if failure:
            print(f"    {run.name} {failure}", flush=True)
        if failure and not run.is_peer:
            self.failed.append(place)

    def measure(self, group: str, rows: list[Row]) -> list[Result]:
        results = []
        for place, row in enumerate(rows, 1):
            label = row.label.replace("`", "")
            print(f"[{group} {place}/{len(rows)}] {label}: ", end="", flush=True)
            result = sample(row, self.turns)
            print(report.progress_line(result), flush=True)
            for series in result.series:
                self.note_failure(f"{group}: {label}", series.run, series.failure)
            if row.goal and not result.is_met:
                self.missed.append(f"{group}: {label}")
            results.append(result)
        return results

    def table(
        self, group: str, rows: list[Row], layout: Callable[[list[Result]], str]
    ) -> str:
        results = self.measure(group, rows)
        turns = max(len(each.values) for result in results for each in result.series)
        text = f"{layout(results)}\n\n{report.caption(turns)}"
        if group != "sizes":
            return text
        picture = self.page.with_suffix(".png")
        plot.draw(results, picture)
        return f"![Latency and bandwidth against size]({picture.name})\n\n{text}"

    def conduct(self, group: str, survey: Survey) -> Findings:
        place = f"{group}: {survey.label.replace('`', '')}"
        findings = Findings(survey)
        print(f"[{place}] ", end="", flush=True)
        for _ in range(self.turns * survey.repeats):
            findings.take_turn()
            print(".", end="", flush=True)
        print()
        for run in survey.runs:
            self.note_failure(place, run, findings.failures.get(run.name))
        return findings

    def surveys(self, group: str, surveys: list[Survey]) -> str:
        findings = [self.conduct(group, survey) for survey in surveys]
        verdicts = [verdict for each in findings for verdict in each.verdicts()]
        self.missed += [f"{group}: {v.goal.label}" for v in verdicts if not v.is_met]
        summary = report.class_table(verdicts)
        print(summary, flush=True)
        tables = map(report.survey_table, findings)
        return "\n\n".join([summary, *tables, report.caption(findings[0].turns)])

    def trigger(self) -> str:
        print("[trigger]", flush=True)
        output = output_of(self.catalogue.weft("trigger"))
        print(output, end="", flush=True)
        return f"{report.trigger_table(output)}\n\n{report.caption(None)}"

    def verbs(self) -> str:
        print("[verbs]", flush=True)
        costs = verbs.measure(self.catalogue)
        self.missed += [f"verbs: {row}" for row in costs.missed()]
        print(costs.table(), flush=True)
        return f"{costs.table()}\n\n{report.caption(None)}"

    def section(self, group: str) -> str:
        try:
            return self.measured(group)
        except RunFailed as failure:
            print(f"    {group} {failure}", flush=True)
            self.failed.append(group)
            return f"The benchmark {failure.word}."

    def measured(self, group: str) -> str:
        match group:
            case "floor":
                return self.table(group, self.catalogue.floors(), report.floor_table)
            case "scaling":
                return self.table(group, self.catalogue.scaling(), report.scaling_table)
            case "rails":
                return self.table(group, self.catalogue.rails(), report.scaling_table)
            case "delay":
                return self.table(group, self.catalogue.delay(), report.scaling_table)
            case "sizes":
                return self.table(group, self.catalogue.sizes(), report.size_table)
            case "ucx":
                rows = self.catalogue.against_ucx()
                return self.table(group, rows, report.speed_up_table)
            case "application":
                rows = self.catalogue.application()
                return self.table(group, rows, report.scaling_table)
            case "patterns":
                return self.surveys(group, self.catalogue.patterns())
            case "one-sided":
                return self.surveys(group, [self.catalogue.one_sided()])
            case "verbs":
                return self.verbs()
            case "trigger":
                return self.trigger()
            case _:
                rows = self.catalogue.speed_ups(group)
                return self.table(group, rows, report.speed_up_table)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    for name in ("programs", "library", "openmpi", "mpich", "lammps"):
        parser.add_argument(f"--{name}", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--guest", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--page", type=Path, help="the page with the tables' markers")
    parser.add_argument("--turns", type=int, default=7, help="runs of each contender")
    parser.add_argument("groups", nargs="*", default=GROUPS, help=" ".join(GROUPS))
    arguments = parser.parse_args()
    if arguments.turns < 1:
        parser.error("needs at least one turn")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("needs two cores")
    for group in arguments.groups:
        if group not in GROUPS:
            parser.error(f"no group is called {group}; there are: {' '.join(GROUPS)}")
    if not arguments.page.is_file():
        parser.error(f"{arguments.page} does not exist")
    for name in ("machine", *arguments.groups):
        if name != "verbs" and not report.has_section(arguments.page, name):
            parser.error(f"{arguments.page} lacks {' '.join(report.markers(name))}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    page, start = arguments.page, time.monotonic()
    catalogue = Catalogue(
        arguments.programs,
        arguments.library,
        arguments.openmpi,
        arguments.mpich,
        arguments.lammps,
    )
    bench = Bench(catalogue, page, arguments.turns)
    for group in arguments.groups:
        if group != "verbs":
            report.replace_section(page, group, bench.section(group))
            report.replace_section(page, "machine", report.machine_table(catalogue))
        elif arguments.guest:
            text, own_page = bench.section(group), page.with_name("verbs.md")
            if own_page.is_file() and report.has_section(own_page, group):
                report.replace_section(own_page, group, text)
        else:
            print("[verbs] left out: it needs a library with verbs, and the guest")
    print(
        f"measured in {time.monotonic() - start:.0f} s; the pages are in {page.parent}"
    )
    for heading, rows in (("short of goal", bench.missed), ("failed", bench.failed)):
        for row in rows:
            print(f"{heading}: {row}")
    return int(bool(bench.failed))


if __name__ == "__main__":
    sys.exit(main())
