"""Results as Markdown, and their places in the page."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

from rows import SIZES, SWEEP_PROVIDERS, SWEEP_TESTS, Catalogue, size_name, sweep_label
from sampling import Measure, Result, Series
from survey import PLACEMENTS, Findings, Test, Verdict

FLOOR_HEADING = "Cache line, us"
PATTERN_NAMES = {"pingpong": "Ping-pong"}


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def figure(series: Series) -> str:
    return series.failure.word if series.failure else number(median(series.values))


def figure_in_unit(series: Series) -> str:
    return figure(series) if series.failure else f"{figure(series)} {series.unit}"


def span(series: Series | None) -> str:
    """The least and the greatest, where they are far enough apart to matter."""
    if not series:
        return ""
    if series.failure or max(series.values) < 1.25 * min(series.values):
        return figure(series)
    return f"{number(min(series.values))} to {number(max(series.values))}"


def judgement(result: Result) -> list[str]:
    """The score, the goal, and whether it is met."""
    goal, score = result.row.goal, result.score
    if not goal:
        return []
    unit = {
        Measure.SPEED: "x the speed",
        Measure.COST: "x the time",
        Measure.VALUE: f" {result.unit}",
    }[goal.measure]
    bound = f"{'at least' if goal.measure is Measure.SPEED else 'at most'} {goal.bound}"
    if score is None:
        return ["", bound, "**no result**"]
    if interval := result.interval:
        unit += " ({} to {})".format(*map(number, interval))
    return [number(score) + unit, bound, "yes" if result.is_met else "**no**"]


def progress_line(result: Result) -> str:
    figures = ", ".join(f"{s.run.name} {figure_in_unit(s)}" for s in result.series)
    if verdict := judgement(result):
        figures += "; {}, goal {}, met: {}".format(*verdict)
    if result.floor:
        figures += f"; cache line {span(result.floor)} us"
    return re.sub("[`*]", "", figures)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    lines.insert(1, "|---" * len(headings) + "|")
    return "\n".join(lines)


def speed_up_table(results: list[Result]) -> str:
    def cells(result: Result) -> list[str]:
        score, goal, met = judgement(result)
        return [
            result.row.label,
            result.unit,
            *map(figure, result.series),
            score.replace(" the speed", ""),
            goal.removeprefix("at least ") + "x",
            met,
            *([span(result.floor)] if floor else []),
        ]

    names = [run.name for run in results[0].row.runs]
    floor = [FLOOR_HEADING] if results[0].floor else []
    headings = ["Test", "Unit", *names, "Speed-up", "Goal", "Met", *floor]
    return table(headings, map(cells, results))


def scaling_table(results: list[Result]) -> str:
    def cells(result: Result) -> list[str]:
        first, *others = result.series
        against = "; ".join(f"{s.run.name}: {figure_in_unit(s)}" for s in others)
        measured = [result.row.label, figure_in_unit(first), against]
        return [*measured, *judgement(result), span(result.floor)]

    headings = ["Test", "Weft", "Against", "Result", "Goal", "Met", FLOOR_HEADING]
    return table(headings, map(cells, results))


def floor_table(results: list[Result]) -> str:
    return table(
        ["Test", "Unit", "Median", "Over the turns"],
        ([r.row.label, r.unit, figure(*r.series), span(*r.series)] for r in results),
    )


def size_table(results: list[Result]) -> str:
    found = {result.row.label: result for result in results}
    panels = [(provider, test) for provider in SWEEP_PROVIDERS for test in SWEEP_TESTS]

    def cells(size: int) -> list[str]:
        row = [found[sweep_label(*panel, size)] for panel in panels]
        pairs = [" / ".join(map(figure, result.series)) for result in row]
        return [size_name(size), *pairs, span(row[0].floor)]

    headings = [
        f"`{provider}`, {found[sweep_label(provider, test, SIZES[0])].unit}"
        for provider, test in panels
    ]
    return table(["Size", *headings, FLOOR_HEADING], map(cells, SIZES))


def test_name(test: Test) -> str:
    pattern, size = test
    return f"{PATTERN_NAMES.get(pattern, pattern.capitalize())}, {size_name(size)}"


def class_table(verdicts: list[Verdict]) -> str:
    def cells(verdict: Verdict) -> list[str]:
        goal = verdict.goal
        bounds = f"{goal.mean}x, {goal.worst}x"
        compared = f"{verdict.compared} of {len(verdict.tests)}"
        if not verdict.cells:
            return [goal.label, compared, "", "", bounds, "**no result**"]
        worst = verdict.worst
        return [
            goal.label,
            compared,
            f"{number(verdict.mean)}x",
            f"{number(worst.speed_up)}x ({test_name(worst.test)}, {worst.placement})",
            bounds,
            "yes" if verdict.is_met else "**no**",
        ]

    headings = ["Class", "Tests compared", "Geometric mean", "Worst", "Goals", "Met"]
    return table(headings, map(cells, verdicts))


def survey_table(findings: Findings) -> str:
    """Each entry has a figure for each placement."""
    names = [run.name for run in findings.survey.runs]

    def column(test: Test, placement: str) -> list[str]:
        if cell := findings.cell(test, placement):
            return [*map(figure, cell.series), f"{number(cell.speed_up)}x"]
        return ["-"] * (len(names) + 1)

    def cells(test: Test) -> list[str]:
        entries = zip(*(column(test, placement) for placement in PLACEMENTS))
        return [test_name(test), *map(" / ".join, entries)]

    headings = [findings.survey.label, *(f"{name}, us" for name in names), "Speed-up"]
    return table(headings, map(cells, findings.survey.tests))


def trigger_table(output: str) -> str:
    rows = [line.split() for line in output.splitlines()[1:]]
    return table(
        ["Provider", "Started by", "Median, us", "99th percentile, us"],
        ([f"`{row[0]}`", " ".join(row[1:-2]), *row[-2:]] for row in rows),
    )


def field_of(file: str, name: str) -> str:
    found = re.search(rf"^{name}\s*[:=]\s*(.*)", Path(file).read_text(), re.MULTILINE)
    return found[1].strip('"') if found else ""


def processor() -> str:
    model = field_of("/proc/cpuinfo", "model name") or platform.machine()
    is_virtual = "hypervisor" in field_of("/proc/cpuinfo", "flags").split()
    kind = "virtual cores" if is_virtual else "cores"
    return f"{len(os.sched_getaffinity(0))} {kind} of {model}"


def generation() -> str:
    """A virtual machine's model name may not tell it, and it decides how quick a copy is."""
    family, model = (
        field_of("/proc/cpuinfo", name) for name in ("cpu family", "model")
    )
    return f" (family {family}, model {model})" if family else ""


def caption(turns: int | None) -> str:
    taken = f", up to {turns} turns" if turns else ""
    return f"Measured on {datetime.now(UTC):%Y-%m-%d}, {processor()}{taken}."


def machine_table(catalogue: Catalogue) -> str:
    memory = int(field_of("/proc/meminfo", "MemTotal").split()[0]) / 2**20
    system = field_of("/etc/os-release", "PRETTY_NAME")
    kernel = re.sub(r"[^\d.].*", "", platform.release())
    versions = [
        f"{name} {record.name.split('-')[1]}"
        for name, package, prefix in (
            ("libfabric", "libfabric", catalogue.openmpi),
            ("Open MPI", "openmpi", catalogue.openmpi),
            ("UCX", "ucx", catalogue.openmpi),
            ("MPICH", "mpich", catalogue.mpich),
        )
        for record in prefix.glob(f"conda-meta/{package}-[0-9]*.json")
    ]
    return table(
        ["Part", "Description"],
        [
            ["Processor", processor() + generation()],
            ["Memory", f"{memory:.0f} GiB"],
            ["System", f"{system}, Linux {kernel}"],
            ["Peers", f"{', '.join(versions)}, as conda-forge builds them"],
        ],
    )


def markers(name: str) -> tuple[str, str]:
    return f"<!-- bench:{name} -->", f"<!-- /bench:{name} -->"


def has_section(page: Path, name: str) -> bool:
    begin, end = markers(name)
    return end in page.read_text().partition(begin)[2]


def replace_section(page: Path, name: str, text: str) -> None:
    begin, end = markers(name)
    before, _, rest = page.read_text().partition(begin)
    page.write_text(f"{before}{begin}\n{text}\n{end}{rest.partition(end)[2]}")
