"""What a run measures, and its JSON file."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

CellKey = tuple[str, str, int]


@dataclass
class Ceilings:
    read_tb_per_s: float
    tflops: dict[str, float]  # by the operands' precision

    def floor_us(self, least_bytes: float, flops: Mapping[str, float]) -> float:
        """`flops` is by the operands' precision. One that the device lacks counts as bf16."""
        compute = sum(
            n / (self.tflops.get(name) or self.tflops["bf16"]) for name, n in flops.items()
        )
        return max(least_bytes / self.read_tb_per_s, compute) / 1e6

    def __str__(self) -> str:
        if self.read_tb_per_s < 1 and max(self.tflops.values()) < 10:  # a CPU
            gemms = ", ".join(f"{name} {1e3 * rate:.0f}" for name, rate in self.tflops.items())
            read = 1e3 * self.read_tb_per_s
            return f"Ceilings: memory read {read:.1f} GB/s; dense GEMM {gemms} GFLOPS."
        gemms = ", ".join(f"{name} {rate:.0f}" for name, rate in self.tflops.items())
        return f"Ceilings: memory read {self.read_tb_per_s:.2f} TB/s; dense GEMM {gemms} TFLOPS."


@dataclass
class CellResult:
    shape: str
    load: str
    tokens: int
    active_experts: float
    least_bytes: float
    flops: int
    floor_us: float | None = None
    us: float | None = None
    host_us: float | None = None  # of the C call
    python_us: float | None = None  # of an eager call from Python, with its output's allocation
    workspace_bytes: int | None = None
    error: float | None = None  # relative L2, over the checked rows
    stages_us: dict[str, float] = field(default_factory=dict)
    peers_us: dict[str, float] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)  # moekern's; they fail the run
    peer_failures: list[str] = field(default_factory=list)
    plan: str = ""  # the kernels that the layer ran
    peer_variants: dict[str, str] = field(default_factory=dict)  # each one's fastest
    sustained_us: float | None = None  # under a load that goes on, where `us` is of short bursts

    @property
    def key(self) -> CellKey:
        return self.shape, self.load, self.tokens

    @property
    def best_peer_us(self) -> float | None:
        return min(self.peers_us.values(), default=None)

    def add_peer(self, name: str, variant: str, us: float) -> None:
        """A peer's fastest configuration counts."""
        if us < self.peers_us.get(name, math.inf):
            self.peers_us[name] = us
            if variant:
                self.peer_variants[name] = variant

    @property
    def passed_us(self) -> float | None:
        """The time, if it is that of a right answer."""
        return None if self.failures else self.us


@dataclass
class Results:
    device: str
    notes: list[str]
    ceilings: Ceilings | None
    cells: list[CellResult] = field(default_factory=list)
    peers_not_run: dict[str, str] = field(default_factory=dict)  # with the reasons

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a killed run leaves valid JSON."""
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        partial.replace(path)

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            saved = json.loads(path.read_text())
            ceilings = saved["ceilings"] and Ceilings(**saved["ceilings"])
            cells = [CellResult(**cell) for cell in saved["cells"]]
            not_run = saved.get("peers_not_run", {})
            return Results(saved["device"], saved["notes"], ceilings, cells, not_run)
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"{path} must be a file written by --json: {error!r}") from error


def best_of(runs: Sequence[Results]) -> Results:
    """Each cell from the run that was fastest in it. A failure in any run is kept instead."""
    devices = sorted({run.device for run in runs})
    if len(devices) > 1:
        raise ValueError(f"the runs must be of one device, not of {' and '.join(devices)}")
    by_key: dict[CellKey, list[CellResult]] = {}
    for run in runs:
        for cell in run.cells:
            by_key.setdefault(cell.key, []).append(cell)
    cells = [min(same, key=lambda cell: cell.passed_us or 0.0) for same in by_key.values()]
    notes = list(dict.fromkeys(note for run in runs for note in run.notes))
    timed = {name for cell in cells for name in cell.peers_us}
    not_run = {
        name: why for run in runs for name, why in run.peers_not_run.items() if name not in timed
    }
    return Results(devices[0], notes, runs[0].ceilings, cells, not_run)
