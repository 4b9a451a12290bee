"""What is measured, against what, and each goal."""

import os
from dataclasses import dataclass
from pathlib import Path

from sampling import Goal, Measure, Row, Run

KIB, MIB = 1 << 10, 1 << 20
SIZES = [8 * 4**step for step in range(10)]
SWEEP_PROVIDERS = ["shm", "tcp"]
SWEEP_TESTS = {"lat": "latency", "bw": "bandwidth"}

LABELS = {
    "lat 8": "8 B latency",
    "lat 4096": "4 KiB latency",
    "lat 65536": "64 KiB latency",
    "rate 8": "8 B message rate",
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
FLOORS = {
    "line": "A cache line from core to core",
    "tcp": "8 B over a loopback socket",
    "memcpy 1048576": "1 MiB by `memcpy`",
    "cma 1048576": "1 MiB by `process_vm_readv`",
    "tcpbw 1048576": "1 MiB over a loopback socket",
}


def size_name(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size // unit} {name}"
    return f"{size} B"


def sweep_label(provider: str, test: str, size: int) -> str:
    return f"{provider} {SWEEP_TESTS[test]}, {size_name(size)}"


def preloading(library: Path) -> dict[str, str]:
    return {"LD_PRELOAD": str(library), "BENCH_LIBRARY": str(library)}


@dataclass(frozen=True)
class Catalogue:
    programs: Path
    library: Path
    openmpi: Path
    mpich: Path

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

    def bare(self, test: str) -> Run:
        return Run("bare machine", self.command(f"floor {test}"), is_peer=True)

    def floor_for(self, provider: str) -> Run | None:
        return None if provider == "tcp" else self.bare("line")

    def mpi(self, test: str, ranks: int, **parameters: str) -> list[str]:
        """Open MPI fails when it cannot use a named component; it takes no other."""
        command = [str(self.openmpi / "bin/mpiexec"), "--allow-run-as-root"]
        if ranks == 2:
            command += ["--bind-to", "core"]
        else:
            command += ["--oversubscribe", "--bind-to", "none"]
            parameters["mpi_yield_when_idle"] = "1"
        for name, value in parameters.items():
            command += ["--mca", name, value]
        return [*command, "-n", str(ranks), *self.command(f"mpibench {test}")]

    def mpi_on_ofi(self, test: str, ranks: int, provider: str) -> list[str]:
        return self.mpi(
            test,
            ranks,
            pml="cm",
            mtl="ofi",
            mtl_ofi_provider_include=provider,
            btl="self",
            coll="basic,tuned,libnbc,self",
        )

    def mpi_contenders(self, test: str) -> list[Run]:
        ucx = self.mpi(test, 2, pml="ucx", pml_ucx_tls="any", pml_ucx_devices="any")
        ucp = str(self.openmpi / "lib/libucp.so.0")
        own = self.mpi(test, 2, pml="ob1", btl="self,sm")
        libmpi = str(self.openmpi / "lib/libmpi.so")
        return [
            Run("Weft", self.mpi_on_ofi(test, 2, "hybrid"), preloading(self.library)),
            Run("UCX", ucx, {"UCX_TLS": "sm,self", "BENCH_LIBRARY": ucp}, is_peer=True),
            Run("Open MPI's own", own, {"BENCH_LIBRARY": libmpi}, is_peer=True),
        ]

    def contenders(self, group: str, test: str) -> list[Run]:
        if group == "mpi":
            return self.mpi_contenders(test)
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
            hosts = str(Path(__file__).with_name("two-rails"))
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
            settings = [f"FI_PROVIDER={provider}", "MPIR_CVAR_NOLOCAL=1"]
            settings += ["MPIR_CVAR_CH4_NETMOD=ofi", str(self.mpich / "bin/mpiexec")]
            placing = ["-launcher", "fork", "-hosts", "127.0.0.1", "-n", "8"]
            return ["env", *settings, *placing, *self.command("mpichbench allreduce")]

        def on_open_mpi(provider: str) -> list[str]:
            return self.mpi_on_ofi("allreduce", 8, provider)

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
