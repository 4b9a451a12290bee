"""Runs that measure many tests each, compared only within one placement of the cores."""

from dataclasses import dataclass, replace
from statistics import geometric_mean, median

from sampling import Run, RunFailed, Series, in_turn, output_of

PLACEMENTS = ["near", "apart"]
MOST_US_FOR_A_NEAR_LINE = 0.15
SAMPLES_FOR_A_CELL = 3
SHARE_OF_TESTS_FOR_A_VERDICT = 0.75

Test = tuple[str, int]  # a pattern of patterns.c, and a size


@dataclass(frozen=True)
class Class:
    """Tests of these sizes, with lower bounds on their mean and worst speed-ups."""

    label: str
    sizes: range
    mean: float
    worst: float


@dataclass(frozen=True)
class Survey:
    label: str
    tests: list[Test]
    # The first is Weft's. The tests are added to each command.
    runs: list[Run]
    classes: list[Class]
    repeats: int = 1


@dataclass(frozen=True)
class Cell:
    test: Test
    placement: str
    series: list[Series]

    @property
    def speed_up(self) -> float:
        first, *others = (median(s.values) for s in self.series if not s.failure)
        return min(others) / first


@dataclass(frozen=True)
class Verdict:
    goal: Class
    tests: list[Test]
    cells: list[Cell]

    @property
    def compared(self) -> int:
        return len({cell.test for cell in self.cells})

    @property
    def mean(self) -> float:
        return geometric_mean(cell.speed_up for cell in self.cells)

    @property
    def worst(self) -> Cell:
        return min(self.cells, key=lambda cell: cell.speed_up)

    @property
    def is_met(self) -> bool:
        if self.compared < SHARE_OF_TESTS_FOR_A_VERDICT * len(self.tests):
            return False
        return self.mean >= self.goal.mean and self.worst.speed_up >= self.goal.worst


class Findings:
    def __init__(self, survey: Survey) -> None:
        self.survey, self.turns = survey, 0
        self.tests = {f"{name}:{size}": (name, size) for name, size in survey.tests}
        self.failures: dict[str, RunFailed] = {}
        self.samples: dict[tuple[Test, str, str], list[float]] = {}

    def take_turn(self) -> None:
        for run in in_turn(self.survey.runs, self.turns):
            if run.name in self.failures:
                continue
            try:
                output = output_of(replace(run, command=[*run.command, *self.tests]))
            except RunFailed as failure:
                self.failures[run.name] = failure
            else:
                self.record(run, output)
        self.turns += 1

    def record(self, run: Run, output: str) -> None:
        """Drops a sample during which the cores moved."""
        for words in map(str.split, output.splitlines()):
            if not words or words[0] not in self.tests:
                continue
            time, *lines = map(float, words[1:])
            before, after = (PLACEMENTS[us > MOST_US_FOR_A_NEAR_LINE] for us in lines)
            if before == after:
                key = self.tests[words[0]], before, run.name
                self.samples.setdefault(key, []).append(time)

    def cell(self, test: Test, placement: str) -> Cell | None:
        """None unless Weft and a peer work, and all that work have enough samples."""
        series = [
            Series(
                run,
                self.samples.get((test, placement, run.name), []),
                failure=self.failures.get(run.name),
            )
            for run in self.survey.runs
        ]
        counts = [len(each.values) for each in series if not each.failure]
        if series[0].failure or len(counts) < 2:
            return None
        is_enough = min(counts) >= min(SAMPLES_FOR_A_CELL, self.turns)
        return Cell(test, placement, series) if is_enough else None

    def verdict(self, goal: Class) -> Verdict:
        tests = [test for test in self.survey.tests if test[1] in goal.sizes]
        cells = (self.cell(test, each) for test in tests for each in PLACEMENTS)
        return Verdict(goal, tests, [cell for cell in cells if cell])

    def verdicts(self) -> list[Verdict]:
        return [self.verdict(goal) for goal in self.survey.classes]
