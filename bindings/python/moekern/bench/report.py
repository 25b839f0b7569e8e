"""Results as text and as Markdown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from .recorded import Baseline
from .results import CellResult, Results

_BANDS: dict[str, Callable[[int], bool]] = {
    "1": lambda tokens: tokens == 1,
    "2-512": lambda tokens: 1 < tokens <= 512,
    "513+": lambda tokens: tokens > 512,
    "all": lambda tokens: True,
}
_CELL_COLUMNS = "{:<24} {:<7} {:>6} {:>6} {:>9} {:>6} {:>7} {:>8} {:>6} {:>11} {:>7} {:>9} {:>8}"


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _text(value: float | None, style: str = ".2f") -> str:
    return "-" if value is None else format(value, style)


def _recorded(baseline: Baseline, cell: CellResult, column: str) -> float | None:
    return baseline.get(cell.key, {}).get(column)


def describe_run(results: Results) -> list[str]:
    lines = [results.device, *results.notes]
    if results.ceilings:
        lines.append(str(results.ceilings))
    return lines


def header(results: Results) -> str:
    columns = "shape,load,tokens,active,µs,TB/s,TFLOPS,floor µs,/floor,workspace B,host µs"
    columns += ",Python µs,error"
    return "\n".join([*describe_run(results), "", _CELL_COLUMNS.format(*columns.split(","))])


def cell_lines(cell: CellResult, baseline: Baseline) -> str:
    line = _CELL_COLUMNS.format(
        cell.shape,
        cell.load,
        cell.tokens,
        _text(cell.active_experts, ".1f"),
        _text(cell.us, ".1f"),
        _text(ratio(cell.least_bytes / 1e6, cell.us), ".3f"),
        _text(ratio(cell.flops / 1e6, cell.us), ".4g"),
        _text(cell.floor_us, ".1f"),
        _text(ratio(cell.us, cell.floor_us)),
        _text(cell.workspace_bytes, "d"),
        _text(cell.host_us, ".1f"),
        _text(cell.python_us, ".1f"),
        _text(cell.error, ".2e"),
    )
    if cell.sustained_us:
        line += f"  sustained {cell.sustained_us:.1f}"
    for column in ("best", "triton"):
        if speed_up := ratio(_recorded(baseline, cell, column), cell.passed_us):
            line += f"  {speed_up:.2f}x {column}"
    stages = [
        _timed(name, us, ratio(_recorded(baseline, cell, name), us))
        for name, us in cell.stages_us.items()
    ]
    peers = [_timed(name, us, ratio(us, cell.passed_us)) for name, us in cell.peers_us.items()]
    variants = [f"{name} ({variant})" for name, variant in cell.peer_variants.items()]
    details = [
        f"{title}: {', '.join(times)}"
        for title, times in (("stages", stages), ("peers", peers), ("at their best", variants))
        if times
    ]
    details += [f"plan: {cell.plan}"] if cell.plan else []
    details += [f"peer skipped: {failure}" for failure in cell.peer_failures]
    details += [f"FAILED: {failure}" for failure in cell.failures]
    return "\n    ".join([line, *details])


def _timed(name: str, us: float, speed_up: float | None) -> str:
    return f"{name} {us:.1f}" + (f" ({speed_up:.2f}x)" if speed_up else "")


@dataclass(frozen=True)
class _Metric:
    title: str
    of: Callable[[CellResult], float | None]
    higher_is_better: bool = True


def _metrics(cells: Sequence[CellResult], baseline: Baseline) -> list[_Metric]:
    uniform = {(c.shape, c.tokens): c.us for c in cells if c.load == "uniform"}

    def over_recorded(column: str, ours: Callable[[CellResult], float | None]) -> _Metric:
        return _Metric(
            f"speed-up over recorded {column}",
            lambda cell: ratio(_recorded(baseline, cell, column), ours(cell)),
        )

    def of_peer(name: str) -> list[_Metric]:
        return [
            _Metric(f"speed-up over {name}", lambda c: ratio(c.peers_us.get(name), c.us)),
            _Metric(
                f"{name} here / recorded",
                lambda c: ratio(c.peers_us.get(name), _recorded(baseline, c, name)),
                higher_is_better=False,
            ),
        ]

    peers = dict.fromkeys(name for cell in cells for name in cell.peers_us)
    return [
        _Metric("time / floor", lambda c: ratio(c.us, c.floor_us), higher_is_better=False),
        _Metric("sustained / burst", lambda c: ratio(c.sustained_us, c.us), higher_is_better=False),
        over_recorded("best", lambda c: c.us),
        over_recorded("triton", lambda c: c.us),
        over_recorded("route", lambda c: c.stages_us.get("route")),
        over_recorded("align", lambda c: c.stages_us.get("align")),
        _Metric(
            "active experts / recorded",
            lambda c: ratio(c.active_experts, _recorded(baseline, c, "active_experts")),
        ),
        _Metric("speed-up over fastest peer here", lambda c: ratio(c.best_peer_us, c.us)),
        *(metric for name in peers for metric in of_peer(name)),
        _Metric(
            "time / uniform load's",
            lambda c: ratio(c.us, uniform.get((c.shape, c.tokens)) if c.load != "uniform" else 0),
            higher_is_better=False,
        ),
    ]


def summary_rows(results: Results, baseline: Baseline) -> list[list[str]]:
    """Geometric means by band of tokens, each load apart, under a header. No failed cell counts."""
    cells = [cell for cell in results.cells if cell.passed_us]
    rows = [["geometric mean by tokens", "load", *_BANDS, "cells", "worst cell"]]
    for load in dict.fromkeys(cell.load for cell in cells):
        for metric in _metrics(cells, baseline):
            values = [(value, c) for c in cells if c.load == load and (value := metric.of(c))]
            if not values:
                continue
            bands = [[v for v, c in values if holds(c.tokens)] for holds in _BANDS.values()]
            means = [_text(geometric_mean(band) if band else None) for band in bands]
            worst, cell = (min if metric.higher_is_better else max)(values, key=lambda v: v[0])
            place = f"{worst:.2f} ({cell.shape} at {cell.tokens})"
            rows.append([metric.title, load, *means, str(len(values)), place])
    return rows


def _verdict(results: Results) -> str:
    failed = [f"{c.shape} {c.load} at {c.tokens}" for c in results.cells if c.failures]
    if failed:
        return f"FAILED, and left out of the means: {'; '.join(failed)}."
    return f"Cells that passed their checks: all {len(results.cells)}."


def not_run_lines(reasons: Mapping[str, str]) -> list[str]:
    return [f"Peer {name} was not run: {reason}." for name, reason in reasons.items()]


def summary(results: Results, baseline: Baseline) -> str:
    rows = summary_rows(results, baseline)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    not_run = not_run_lines(results.peers_not_run)
    return "\n".join(["", *(lines if len(rows) > 1 else []), *not_run, _verdict(results)])


def markdown_table(rows: Sequence[Sequence[object]]) -> str:
    rule = ["---"] * len(rows[0])
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [rows[0], rule, *rows[1:]])


def markdown(results: Results, baseline: Baseline) -> str:
    by_key = {cell.key: cell for cell in results.cells}
    tokens = sorted({cell.tokens for cell in results.cells})

    def grid(title: str, figure: Callable[[CellResult], float | None], form: str) -> list[str]:
        def text(cell: CellResult | None) -> str:
            return "" if cell is None else _text(figure(cell), form) if cell.passed_us else "failed"

        rows = [["shape", "load", *map(str, tokens)]]
        for row in dict.fromkeys((cell.shape, cell.load) for cell in results.cells):
            rows.append([*row, *(text(by_key.get((*row, count))) for count in tokens)])
        return (
            [f"{title}, by tokens:", markdown_table(rows)]
            if any(map(figure, results.cells))
            else []
        )

    def speed_up(cell: CellResult) -> float | None:
        return ratio(_recorded(baseline, cell, "best") if baseline else cell.best_peer_us, cell.us)

    peer = "best recorded peer" if baseline else "fastest peer timed in the run"
    parts = [
        "\n".join(f"- {line}" for line in describe_run(results)),
        *grid("Time in µs", lambda cell: cell.us, ".1f"),
        *grid("Sustained time in µs", lambda cell: cell.sustained_us, ".1f"),
        *grid("Multiple of the floor", lambda cell: ratio(cell.us, cell.floor_us), ".2f"),
        *grid(f"Speed-up over the {peer}", speed_up, ".2f"),
        markdown_table(summary_rows(results, baseline)),
        *not_run_lines(results.peers_not_run),
        _verdict(results),
    ]
    return "\n\n".join(parts) + "\n"
