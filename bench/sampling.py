"""Runs the programs of a row in turns, and judges the row against its goal."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from statistics import median
from typing import TypeVar

SECONDS_FOR_A_RUN = 20
TURNS_FOR_AN_INTERVAL = 30
TUNING_PREFIXES = ("FI_", "OMPI_", "MPIR_", "UCX_", "LD_PRELOAD")

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """A command that prints "VALUE UNIT"."""

    name: str
    command: list[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    is_peer: bool = False
    # For a program that does not check itself: lines that it must print.
    proofs: Sequence[str] = ()


class Measure(Enum):
    SPEED = "the first run's speed over that of the best other run"
    COST = "the inverse of that"
    VALUE = "the first run's own figure"


@dataclass(frozen=True)
class Goal:
    """A lower bound on a speed, or an upper bound on a cost or a value."""

    measure: Measure
    bound: float


@dataclass(frozen=True)
class Row:
    label: str
    runs: list[Run]
    goal: Goal | None = None
    floor: Run | None = None
    most_turns: int | None = None
    # For a row whose turns vary more than its contenders differ.
    repeats: int = 1


class RunFailed(Exception):
    def __init__(self, word: str, detail: str) -> None:
        super().__init__(f"{word}: {detail}")
        self.word = word


@dataclass
class Series:
    """One run's figure in each turn. A failure ends the series and voids it."""

    run: Run
    values: list[float] = field(default_factory=list)
    unit: str = ""
    failure: RunFailed | None = None

    def take_turn(self) -> None:
        if self.failure:
            return
        try:
            value, self.unit = parse_figure(output_of(self.run))
            self.values.append(value)
        except RunFailed as failure:
            self.failure = failure


@dataclass(frozen=True)
class Result:
    row: Row
    series: list[Series]
    floor: Series | None

    @property
    def unit(self) -> str:
        return next((each.unit for each in self.series if each.unit), "")

    def scores(self) -> list[float]:
        """What the goal is about, in each turn, sorted. Empty if a run that it needs failed."""
        first, *others = self.series
        goal = self.row.goal
        if first.failure or not goal:
            return []
        if goal.measure is Measure.VALUE:
            return sorted(first.values)
        power = 1 if first.unit.endswith("/s") else -1
        speeds: list[list[float]] = [
            [(a / b) ** power for a, b in zip(first.values, other.values)]
            for other in others
            if not other.failure
        ]
        against_best = min(speeds, key=median, default=[])
        return sorted(
            x if goal.measure is Measure.SPEED else 1 / x for x in against_best
        )

    @property
    def score(self) -> float | None:
        scores = self.scores()
        return median(scores) if scores else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The score's 95% confidence interval, by rank, if there were enough turns for one."""
        scores = self.scores()
        if len(scores) < TURNS_FOR_AN_INTERVAL:
            return None
        outside = int(len(scores) / 2 - 0.98 * len(scores) ** 0.5) - 1
        return scores[outside], scores[-1 - outside]

    @property
    def is_met(self) -> bool:
        goal, score = self.row.goal, self.score
        if not goal or score is None:
            return False
        if goal.measure is Measure.SPEED:
            return score >= goal.bound
        return score <= goal.bound


def parse_figure(output: str) -> tuple[float, str]:
    try:
        value, unit = output.splitlines()[-1].split()
        return float(value), unit
    except (IndexError, ValueError):
        raise RunFailed("fails", f"printed {output[:200]!r}") from None


def stop(process: subprocess.Popen[str]) -> None:
    """Asks first, because only mpiexec can end its ranks and remove their files."""
    for request in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, request)
            process.wait(3)


def output_of(run: Run, seconds: int = SECONDS_FOR_A_RUN) -> str:
    untuned = {k: v for k, v in os.environ.items() if not k.startswith(TUNING_PREFIXES)}
    with subprocess.Popen(
        run.command,
        env={**untuned, "FI_TCP_IFACE": "lo", **run.environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            raise RunFailed("hangs", f"no result in {seconds} s") from None
        finally:
            if process.returncode is None:
                stop(process)
    if process.returncode:
        said = " ".join((errors or output).replace("--", "").split())[:300]
        raise RunFailed("fails", said or f"status {process.returncode}")
    for proof in run.proofs:
        if proof not in output.splitlines():
            raise RunFailed("fails", f"printed {output[:200]!r}, without {proof!r}")
    return output


def in_turn(contenders: list[T], turn: int) -> list[T]:
    """The order alternates, so that no run always follows the same one."""
    return contenders[::-1] if turn % 2 else contenders


def sample(row: Row, turns: int) -> Result:
    series = [Series(run) for run in row.runs]
    floor = Series(row.floor) if row.floor else None
    for turn in range(min(turns, row.most_turns or turns) * row.repeats):
        for each in in_turn(series, turn):
            each.take_turn()
        if floor:
            floor.take_turn()
    return Result(row, series, floor)
