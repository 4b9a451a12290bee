"""Latency and bandwidth against size, as one picture."""

from importlib import import_module
from math import nan
from pathlib import Path
from statistics import median
from typing import Any

from rows import SIZES, SWEEP_PROVIDERS, SWEEP_TESTS, size_name, sweep_label
from sampling import Result

STYLES = [
    {"color": "#0072b2", "marker": "o"},
    {"color": "#d55e00", "marker": "s", "linestyle": "--"},
]


def draw_panel(axes: Any, results: list[Result], is_logarithmic: bool) -> None:
    for place, style in enumerate(STYLES):
        series = [result.series[place] for result in results]
        turns = [[nan] if each.failure else each.values for each in series]
        name = series[0].run.name
        axes.plot(SIZES, [*map(median, turns)], label=name, markersize=4, **style)
        least, most = [*map(min, turns)], [*map(max, turns)]
        axes.fill_between(SIZES, least, most, color=style["color"], alpha=0.15, lw=0)
    axes.set_xscale("log", base=2)
    axes.set_xticks(SIZES, [*map(size_name, SIZES)], rotation=40, ha="right")
    if is_logarithmic:
        axes.set_yscale("log")
        axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    else:
        axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")


def draw(results: list[Result], file: Path) -> None:
    found = {result.row.label: result for result in results}
    # By name, so that the type checker needs no copy of matplotlib.
    figure = import_module("matplotlib.figure").Figure((10, 7), layout="constrained")
    grid = figure.subplots(len(SWEEP_PROVIDERS), len(SWEEP_TESTS))
    for provider, line in zip(SWEEP_PROVIDERS, grid):
        for (test, name), axes in zip(SWEEP_TESTS.items(), line):
            panel = [found[sweep_label(provider, test, size)] for size in SIZES]
            draw_panel(axes, panel, is_logarithmic=test == "lat")
            better = "lower" if test == "lat" else "higher"
            axes.set_title(f"{provider} {name} ({better} is better)", loc="left")
            axes.set_ylabel(panel[0].unit.replace("us", "\N{MICRO SIGN}s"))
    figure.supxlabel("Message size", fontsize="medium")
    figure.savefig(file, dpi=100)
