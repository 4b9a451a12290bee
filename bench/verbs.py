"""Counts what a message costs each library on Soft-RoCE, which is too slow to time."""

import shlex
from dataclasses import dataclass

import report
from rows import HERE, KIB, MIB, Catalogue, size_name
from sampling import Run, RunFailed, output_of

SIZES = [8, 4 * KIB, 16 * KIB, 64 * KIB, MIB, 4 * MIB]
# In the order of counts.h. The last depends on the time that passes, and has no goal.
COUNTS = ["Registrations", "Send requests", "Receive requests", "System calls", "Waits"]
SECONDS_FOR_A_RUN, SECONDS_FOR_THE_GUEST = 120, 1200
# A connection's upkeep, such as a grant of credit, falls on a message now and then.
TOLERANCE = 0.05


@dataclass(frozen=True)
class Costs:
    """For each size and contender, with Weft first. None stands for a failure."""

    names: list[str]
    figures: dict[int, list[list[float] | None]]

    def excesses(self, size: int) -> list[str]:
        own, *others = self.figures[size]
        return [
            name.lower()
            for place, name in enumerate(COUNTS[:-1])
            if own and any(it and own[place] > it[place] + TOLERANCE for it in others)
        ]

    def missed(self) -> list[str]:
        return [f"{size_name(s)}, {it}" for s in SIZES for it in self.excesses(s)]

    def table(self) -> str:
        def cell(size: int, place: int) -> str:
            shown = (
                f"{round(it[place], 2):g}" if it else "fails"
                for it in self.figures[size]
            )
            return " / ".join(shown)

        def cells(size: int) -> list[str]:
            verdict = "**no**" if self.excesses(size) else "yes"
            return [
                size_name(size),
                *(cell(size, it) for it in range(len(COUNTS))),
                verdict,
            ]

        table = report.table(["Size", *COUNTS, "Met"], map(cells, SIZES))
        return f"Each cell has {' / '.join(self.names)}.\n\n{table}"


def contenders(catalogue: Catalogue, size: int) -> list[Run]:
    stock = catalogue.stock(f"fibench verbs;ofi_rxm count {size}")
    ucx = catalogue.command(f"ucxbench count {size}")
    return [
        catalogue.weft(f"fibench verbs count {size}"),
        # Its default overflows the device's completion queue.
        Run(stock.name, stock.command, {**stock.environment, "FI_UNIVERSE_SIZE": "16"}),
        catalogue.ucx(ucx, "verbs"),
    ]


def command_line(catalogue: Catalogue, size: int, run: Run) -> str:
    """It prints one line: the size, the contender, and the counts or an error."""
    preloaded = (
        f"{catalogue.programs / 'counter'} {run.environment.get('LD_PRELOAD', '')}"
    )
    settings = {**run.environment, "LD_PRELOAD": preloaded.strip()}
    words = ["timeout", str(SECONDS_FOR_A_RUN), "env"]
    words += [f"{name}={value}" for name, value in settings.items()] + run.command
    return f'echo {size} {run.name} "$({shlex.join(words)} 2>&1 | tail -n 1)"'


def measure(catalogue: Catalogue) -> Costs:
    script = ["mount -t tracefs tracefs /sys/kernel/tracing"]
    for size in SIZES:
        script += [
            command_line(catalogue, size, it) for it in contenders(catalogue, size)
        ]
    command = [str(HERE.parent / "scripts/rdma-guest"), "bash", "-c", "\n".join(script)]
    limit = {"GUEST_SECONDS": str(SECONDS_FOR_THE_GUEST)}
    output = output_of(Run("the guest", command, limit), SECONDS_FOR_THE_GUEST + 60)

    def figures(size: int, name: str) -> list[float] | None:
        for line in output.splitlines():
            if line.startswith(f"{size} {name} ") and line.endswith(" counts"):
                return [float(word) for word in line.split()[2:-1]]
        return None

    for line in output.splitlines():
        if not line.endswith(" counts"):
            print(f"    {line}", flush=True)
    names = [run.name for run in contenders(catalogue, 1)]
    costs = Costs(names, {size: [figures(size, it) for it in names] for size in SIZES})
    if any(own is None for own, *_ in costs.figures.values()):
        raise RunFailed("fails", "Weft gave no counts")
    return costs
