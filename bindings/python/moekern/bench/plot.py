"""Time against tokens, with the floor: one panel per shape."""

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .recorded import Baseline
from .results import CellResult, Results

_PANELS_PER_ROW = 4


def _draw(axes: Axes, cells: Sequence[CellResult], baseline: Baseline) -> None:
    def curve(load: str, label: str, style: str, us: Callable[[CellResult], float | None]) -> None:
        points = sorted((c.tokens, time) for c in cells if c.load == load and (time := us(c)))
        if points:
            axes.loglog(*zip(*points, strict=True), style, label=label, markersize=4)

    curve("uniform", "moekern", "C0o-", lambda c: c.passed_us)
    curve("skewed", "moekern, skewed load", "C4x", lambda c: c.passed_us)
    curve("same", "moekern, same experts", "C9+", lambda c: c.passed_us)
    curve("uniform", "best recorded peer", "C1s-", lambda c: baseline.get(c.key, {}).get("best"))
    curve("uniform", "fastest peer here", "C2^:", lambda c: c.best_peer_us)
    curve("uniform", "floor", "k--", lambda c: c.floor_us)
    axes.set(title=cells[0].shape, xlabel="tokens", ylabel="µs")
    axes.grid(alpha=0.3)


def check_name(path: Path) -> None:
    endings = Figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in endings:
        raise ValueError(f"--plot {path} must end in one of .{', .'.join(endings)}")


def plot(results: Results, baseline: Baseline, path: Path) -> None:
    shapes = list(dict.fromkeys(cell.shape for cell in results.cells))
    columns = min(len(shapes), _PANELS_PER_ROW)
    rows = -(-len(shapes) // columns)
    figure = Figure(figsize=(max(3.4 * columns, 6), 2.9 * rows + 0.7), layout="constrained")
    legend: dict[str, Artist] = {}
    for index, shape in enumerate(shapes, start=1):
        axes = figure.add_subplot(rows, columns, index)
        _draw(axes, [cell for cell in results.cells if cell.shape == shape], baseline)
        legend |= {str(line.get_label()): line for line in axes.get_lines()}
    figure.legend(handles=list(legend.values()), loc="outside lower center", ncols=3)
    figure.suptitle(results.device)
    figure.savefig(path, dpi=110)
