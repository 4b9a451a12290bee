"""What is measured, against what, and each goal."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from sampling import Goal, Measure, Row, Run, output_of
from survey import Class, Survey

HERE = Path(__file__).parent
KIB, MIB = 1 << 10, 1 << 20
SIZES = [8 * 4**step for step in range(10)]
SWEEP_PROVIDERS = ["shm", "tcp"]
SWEEP_TESTS = {"lat": "latency", "bw": "bandwidth"}

LABELS = {
    "lat 8": "8 B latency",
    "lat 4096": "4 KiB latency",
    "lat 65536": "64 KiB latency",
    "lat 1048576": "1 MiB latency",
    "rate 8": "8 B message rate",
    "rate 256": "256 B message rate",
    "bw 65536": "64 KiB bandwidth",
    "bw 1048576": "1 MiB bandwidth",
    "posted 1000": "1,000 posted",
    "unexp 1000": "1,000 unexpected",
    "read 8": "8 B read",
    "fadd": "Fetch-and-add",
}
SPEED_UPS: dict[str, dict[str, float]] = {
    "shm": {
        "lat 8": 1.3,
        "lat 4096": 1.1,
        "lat 65536": 1.4,
        "rate 8": 3,
        "bw 1048576": 1.5,
        "posted 1000": 10,
        "unexp 1000": 5,
        "read 8": 3,
        "fadd": 1.2,
    },
    "tcp": {
        "lat 8": 1.15,
        "lat 65536": 1.1,
        "rate 8": 10,
        "bw 1048576": 1.2,
        "posted 1000": 10,
        "fadd": 1.1,
    },
    "mpi": {"lat 8": 1.05, "lat 65536": 1.2, "rate 8": 1.1, "bw 1048576": 1.2},
}
UCX_TESTS = [test for test in LABELS if test.startswith(("lat", "rate", "bw"))]
UCX_SETTINGS = {
    "shm": {"UCX_TLS": "sm,self"},
    "tcp": {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"},
    "verbs": {"UCX_TLS": "rc_verbs,ud_verbs", "UCX_NET_DEVICES": "rxe0:1"},
}

ROUND_SIZES = [8, 256, 2 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 8 * MIB]
# A library's thresholds are powers of two, and it is slowest just past them.
ODD_SIZES = [48, 768, 6 * KIB, 96 * KIB, 384 * KIB, 3 * MIB]
PATTERNS = {
    "pingpong": sorted(ROUND_SIZES + ODD_SIZES),
    "exchange": sorted(ROUND_SIZES + ODD_SIZES),
    "stream": [8, 2 * KIB, 64 * KIB, MIB],
    "allreduce": [8, 2 * KIB, 64 * KIB, MIB],
}
ONE_SIDED_SIZES = [8, 256, 4 * KIB, 64 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB]
SMALL, LARGE = range(2 * KIB + 1), range(2 * KIB + 1, 64 * MIB + 1)
# The geometric mean and the worst speed-up, for small and for large messages.
PATTERN_GOALS = {"shm": [(1.05, 0.8), (1.9, 1.0)], "tcp": [(1.7, 1.05), (1.7, 1.0)]}
PATHS = {"shm": "One host", "tcp": "Over tcp"}

FLOORS = {
    "line": "A cache line from core to core",
    "tcp": "8 B over a loopback socket",
    "memcpy 1048576": "1 MiB by `memcpy`",
    "cma 1048576": "1 MiB by `process_vm_readv`",
    "tcpbw 1048576": "1 MiB over a loopback socket",
}


def size_name(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size >= unit and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def sweep_label(provider: str, test: str, size: int) -> str:
    return f"{provider} {SWEEP_TESTS[test]}, {size_name(size)}"


def preloading(library: Path) -> dict[str, str]:
    return {"LD_PRELOAD": str(library), "BENCH_LIBRARY": str(library)}


def classes(
    label: str, small: tuple[float, float], large: tuple[float, float]
) -> list[Class]:
    return [
        Class(f"{label}, up to 2 KiB", SMALL, *small),
        Class(f"{label}, larger", LARGE, *large),
    ]


@dataclass(frozen=True)
class Catalogue:
    programs: Path
    library: Path
    openmpi: Path
    mpich: Path
    lammps: Path

    @property
    def libfabric(self) -> Path:
        return self.openmpi / "lib/libfabric.so.1"

    def command(self, line: str) -> list[str]:
        program, *arguments = line.split()
        return [str(self.programs / program), *arguments]

    def weft(self, line: str, name: str = "Weft") -> Run:
        return Run(name, self.command(line), preloading(self.library))

    def stock(self, line: str, name: str = "libfabric") -> Run:
        return Run(name, self.command(line), preloading(self.libfabric), is_peer=True)

    def ucx(self, command: list[str], path: str) -> Run:
        proof = {"BENCH_LIBRARY": str(self.openmpi / "lib/libucp.so.0")}
        return Run("UCX", command, UCX_SETTINGS[path] | proof, is_peer=True)

    def bare(self, test: str) -> Run:
        return Run("bare machine", self.command(f"floor {test}"), is_peer=True)

    def floor_for(self, provider: str) -> Run | None:
        return None if provider == "tcp" else self.bare("line")

    def mpi(self, program: list[str], ranks: int, **parameters: str) -> list[str]:
        """Open MPI fails when it cannot use a named component; it takes no other."""
        command = [str(self.openmpi / "bin/mpiexec"), "--allow-run-as-root"]
        if ranks == 2:
            command += ["--bind-to", "core"]
        else:
            command += ["--oversubscribe", "--bind-to", "none"]
            parameters["mpi_yield_when_idle"] = "1"
        for name, value in parameters.items():
            command += ["--mca", name, value]
        return [*command, "-n", str(ranks), *program]

    def mpi_on_ofi(self, program: list[str], ranks: int, provider: str) -> list[str]:
        return self.mpi(
            program,
            ranks,
            pml="cm",
            mtl="ofi",
            mtl_ofi_provider_include=provider,
            btl="self",
            coll="basic,tuned,libnbc,self",
        )

    def mpi_contenders(self, program: list[str], path: str) -> list[Run]:
        def on_ofi(provider: str) -> list[str]:
            return self.mpi_on_ofi(program, 2, provider)

        def own(**transport: str) -> Run:
            command = self.mpi(program, 2, pml="ob1", **transport)
            proof = {"BENCH_LIBRARY": str(self.openmpi / "lib/libmpi.so")}
            return Run("Open MPI's own", command, proof, is_peer=True)

        on_ucx = self.mpi(
            program, 2, pml="ucx", pml_ucx_tls="any", pml_ucx_devices="any"
        )
        ucx, weft = self.ucx(on_ucx, path), preloading(self.library)
        if path == "shm":
            return [Run("Weft", on_ofi("hybrid"), weft), ucx, own(btl="self,sm")]
        stock = preloading(self.libfabric)
        runs = [
            Run("Weft", on_ofi("tcp"), weft),
            Run("libfabric", on_ofi("tcp;ofi_rxm"), stock, is_peer=True),
            ucx,
            own(btl="self,tcp", btl_tcp_if_include="lo"),
        ]
        ethernet = str(HERE / "ethernet")
        return [replace(run, command=[ethernet, *run.command]) for run in runs]

    def mpich_on_ofi(self, line: str, ranks: int, provider: str) -> list[str]:
        command = ["env", f"FI_PROVIDER={provider}", "MPIR_CVAR_NOLOCAL=1"]
        command += ["MPIR_CVAR_CH4_NETMOD=ofi", str(self.mpich / "bin/mpiexec")]
        command += ["-launcher", "fork", "-hosts", "127.0.0.1"]
        if ranks == 2:
            command += ["-bind-to", "core"]
        return [*command, "-n", str(ranks), *self.command(line)]

    def contenders(self, group: str, test: str) -> list[Run]:
        if group == "mpi":
            return self.mpi_contenders(self.command(f"mpibench {test}"), "shm")
        line = f"fibench {group} {test}"
        return [self.weft(line), self.stock(line)]

    def speed_ups(self, group: str) -> list[Row]:
        return [
            Row(
                LABELS[test],
                self.contenders(group, test),
                Goal(Measure.SPEED, bound),
                self.floor_for(group),
            )
            for test, bound in SPEED_UPS[group].items()
        ]

    def against_ucx(self) -> list[Row]:
        return [
            Row(
                f"`{path}`, {LABELS[test]}",
                [
                    self.weft(f"fibench {path} {test}"),
                    self.ucx(self.command(f"ucxbench {test}"), path),
                ],
                Goal(Measure.SPEED, 1),
                self.floor_for(path),
            )
            for path in PATHS
            for test in UCX_TESTS
        ]

    def patterns(self) -> list[Survey]:
        return [
            Survey(
                label,
                [(name, size) for name, sizes in PATTERNS.items() for size in sizes],
                self.mpi_contenders(self.command("patterns"), path),
                classes(label, *PATTERN_GOALS[path]),
                repeats=2,
            )
            for path, label in PATHS.items()
        ]

    def one_sided(self) -> Survey:
        command = self.mpich_on_ofi("mpichpatterns", 2, "shm")
        return Survey(
            "`shm`",
            [(name, size) for name in ("put", "get") for size in ONE_SIDED_SIZES],
            [
                Run("Weft", command, preloading(self.library)),
                Run("libfabric", command, preloading(self.libfabric), is_peer=True),
            ],
            classes("Put and get", (1, 1), (1, 1)),
            repeats=2,
        )

    def application(self) -> list[Row]:
        """Two ranks add in one order, so every run must end with the same energy, to the bit."""
        program = [str(self.lammps / "bin/lmp"), "-in", str(HERE / "melt.lmp")]
        program += ["-screen", "none", "-log", "none", "-nocite"]
        with_its_mpi = replace(self, openmpi=self.lammps)
        contenders = {
            path: with_its_mpi.mpi_contenders(program, path) for path in PATHS
        }
        energy = output_of(contenders["shm"][-1]).splitlines()[-2]
        proofs = [energy, *(f"rank {rank} proved its library" for rank in (0, 1))]

        def witnessed(run: Run) -> Run:
            preloads = (
                f"{self.programs / 'witness'} {run.environment.get('LD_PRELOAD', '')}"
            )
            environment = {**run.environment, "LD_PRELOAD": preloads}
            return replace(run, environment=environment, proofs=proofs)

        return [
            Row(
                f"{label}, a time step",
                [*map(witnessed, contenders[path])],
                Goal(Measure.SPEED, 1),
                self.floor_for(path),
            )
            for path, label in PATHS.items()
        ]

    def floors(self) -> list[Row]:
        return [Row(label, [self.bare(test)]) for test, label in FLOORS.items()]

    def sizes(self) -> list[Row]:
        return [
            Row(
                sweep_label(provider, test, size),
                self.contenders(provider, f"{test} {size}"),
                floor=self.floor_for(provider) if test == "lat" else None,
                most_turns=3,
            )
            for provider in SWEEP_PROVIDERS
            for size in SIZES
            for test in SWEEP_TESTS
        ]

    def scaling(self) -> list[Row]:
        return [
            *self.hybrid(),
            *self.threads(),
            *self.matching(),
            *self.idle_peers(),
            *self.memory(),
            *self.start_up(),
            *self.crowded(),
        ]

    def rails(self) -> list[Row]:
        def run(name: str, rate: str, options: str = "", **settings: str) -> Run:
            line = f"fibench -n /run/netns/right {options} tcp bw {MIB}"
            variables = {**preloading(self.library), **settings}
            variables["FI_TCP_IFACE"] = "fast,slow"
            assignments = [f"{key}={value}" for key, value in variables.items()]
            hosts = str(HERE / "two-rails")
            return Run(name, [hosts, rate, "env", *assignments, *self.command(line)])

        capped = "100gbit", "-r 200000000"
        return [
            Row(
                "Two rails of 4 Gb/s, 1 MiB bandwidth",
                [run("Weft", "4gbit"), run("one rail", "4gbit", FI_MAX_RAILS="1")],
                Goal(Measure.SPEED, 1.8),
                most_turns=3,
            ),
            Row(
                "Four streams of 1.6 Gb/s, 1 MiB bandwidth",
                [
                    run("Weft", *capped, FI_MAX_RAILS="1", FI_TCP_STREAMS="4"),
                    run("one stream", *capped, FI_MAX_RAILS="1"),
                ],
                Goal(Measure.SPEED, 3.5),
                most_turns=3,
            ),
        ]

    def delay(self) -> list[Row]:
        def run(name: str, library: Path, test: str, delay: int) -> Run:
            cable = [str(HERE / "ethernet"), *self.command(f"delayed {delay} 8"), "env"]
            variables = [f"{key}={value}" for key, value in preloading(library).items()]
            command = [*cable, *variables, *self.command(f"fibench tcp {test}")]
            return Run(name, command, is_peer=library != self.library)

        tests = [(150, "lat", size * KIB) for size in (64, 384, 768, 1024, 1536, 3072)]
        tests += [(150, "bw", 192 * KIB), (150, "bw", MIB)]
        tests += [(1000, "lat", size * KIB) for size in (1024, 2304, 4096)]
        return [
            Row(
                sweep_label(f"{delay:,} us, `tcp`", test, size),
                [
                    run("Weft", self.library, f"{test} {size}", delay),
                    run("libfabric", self.libfabric, f"{test} {size}", delay),
                ],
                Goal(Measure.SPEED, 1),
                most_turns=3,
            )
            for delay, test, size in tests
        ]

    def hybrid(self) -> list[Row]:
        return [
            Row(
                f"`hybrid` with an idle tcp peer, {LABELS[test]}",
                [
                    self.weft(f"fibench -i 1 -p tcp hybrid {test}"),
                    self.weft(f"fibench shm {test}", "`shm`"),
                ],
                goal,
                self.floor_for("shm"),
                repeats=5,
            )
            for test, goal in (
                ("lat 8", Goal(Measure.COST, 1.05)),
                ("rate 8", Goal(Measure.SPEED, 0.95)),
            )
        ]

    def threads(self) -> list[Row]:
        return [
            Row(
                "`FI_THREAD_SAFE` with one thread, 8 B message rate",
                [
                    self.weft("fibench -s shm rate 8"),
                    self.weft("fibench shm rate 8", "`FI_THREAD_DOMAIN`"),
                ],
                Goal(Measure.SPEED, 0.75),
                self.floor_for("shm"),
            ),
            Row(
                "Two threads on endpoints of their own, rate of each",
                [self.weft("threads one"), self.weft("threads two", "two processes")],
                Goal(Measure.SPEED, 0.9),
            ),
            Row(
                "Two threads on contexts of one scalable endpoint, rate of each",
                [
                    self.weft("threads contexts"),
                    self.weft("threads one", "endpoints of their own"),
                ],
                Goal(Measure.SPEED, 0.9),
            ),
        ]

    def matching(self) -> list[Row]:
        return [
            Row(
                f"A match among 50,000 {queue}, {name}'s mask",
                [
                    self.weft(f"matching {mask} {queue} 50000"),
                    self.weft(f"matching {mask} {queue} 100", "among 100"),
                ],
                Goal(Measure.COST, 3),
                repeats=3,
            )
            for queue in ("posted", "unexpected")
            for mask, name in (("mpich", "MPICH"), ("openmpi", "Open MPI"))
        ]

    def idle_peers(self) -> list[Row]:
        return [
            Row(
                f"`{provider}` with 1,000 idle peers, 8 B latency",
                [
                    self.weft(f"fibench -i 1000 {provider} lat 8"),
                    self.weft(f"fibench {provider} lat 8", "with none"),
                ],
                Goal(Measure.COST, 1.2),
                self.floor_for(provider),
            )
            for provider in ("shm", "tcp")
        ]

    def memory(self) -> list[Row]:
        cases = [
            ("100,000 unused IP addresses, each", "addresses hybrid 100000", 64),
            ("100,000 unused `shm` addresses, each", "addresses shm 100000", 64),
            ("Shared memory of 64 processes, all to all", "all-to-all hybrid 64", 256),
        ]
        return [
            Row(
                label,
                [self.weft(f"memory {test}")],
                Goal(Measure.VALUE, bound),
                most_turns=1,
            )
            for label, test, bound in cases
        ]

    def start_up(self) -> list[Row]:
        return [
            Row(
                f"`fi_getinfo` to an enabled `{provider}` endpoint",
                [
                    self.weft(f"fibench {provider} start"),
                    self.stock("fibench shm start", "libfabric's `shm`"),
                ],
                Goal(Measure.COST, 1),
            )
            for provider in ("shm", "hybrid")
        ]

    def crowded(self) -> list[Row]:
        """Open MPI's MTL cannot use libfabric's shm, so it runs on its tcp."""
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))

        def on_mpich(provider: str) -> list[str]:
            return self.mpich_on_ofi("mpichbench allreduce", 8, provider)

        def on_open_mpi(provider: str) -> list[str]:
            return self.mpi_on_ofi(self.command("mpibench allreduce"), 8, provider)

        return [
            Row(
                f"Allreduce by eight {mpi} ranks on two cores",
                [
                    Run(
                        "Weft",
                        ["taskset", "-c", cores, *launch("hybrid")],
                        preloading(self.library),
                    ),
                    Run(
                        f"libfabric's `{provider}`",
                        ["taskset", "-c", cores, *launch(provider)],
                        preloading(self.libfabric),
                        is_peer=True,
                    ),
                ],
                Goal(Measure.COST, 1),
                repeats=repeats,
            )
            for mpi, launch, provider, repeats in (
                ("MPICH", on_mpich, "shm", 40),
                ("Open MPI", on_open_mpi, "tcp;ofi_rxm", 1),
            )
        ]
