"""A real model's results as text: a row for each implementation at each count of tokens."""

from collections.abc import Iterator, Sequence

from ..report import ratio
from ..results import CellResult, Results

OURS = "moekern"
INT8, EAGER = f"{OURS}, int8 activations", f"{OURS}, no graph"
WIDTH = 100
_ROW = "{:>6}  {:<36} {:>11} {:>9} {:>8}"
TITLES = _ROW.format("tokens", "implementation", "µs", "/moekern", "error %")


def lines(cells: Sequence[CellResult]) -> Iterator[str]:
    """`cells` are of one count of tokens. The first is the default, and has the peers."""
    first = cells[0]

    def row(name: str, us: float | None, error: float | None = None) -> str:
        figures = (us, ".1f"), (ratio(us, first.passed_us), ".2f"), (error and 100 * error, ".2g")
        texts = ("" if value is None else format(value, style) for value, style in figures)
        return _ROW.format(first.tokens if name == OURS else "", name, *texts).rstrip()

    for cell in cells:
        yield row(OURS + cell.shape.removeprefix(first.shape), cell.passed_us, cell.error)
        yield from (f"{'':8}FAILED: {failure}" for failure in cell.failures)
    yield row("floor", first.floor_us)
    for name, us in sorted(first.peers_us.items(), key=lambda each: each[1]):
        variant = first.peer_variants.get(name)
        yield row(f"{name} ({variant})" if variant else name, us)
    yield from (f"{'':8}Peer skipped: {failure}" for failure in first.peer_failures)


def closing(results: Results, device: str) -> Iterator[str]:
    yield (
        "/moekern is a row's time over moekern's, so above 1 is slower. The floor is the longer of "
        "reading the weights in use and of multiplying, at the ceilings' rates."
        + " Those are torch's, and can be beaten."
        * (device == "cpu")
    )
    peers = {name for cell in results.cells for name in cell.peers_us}
    if peers - {"transformers"}:
        yield '"Experts only" is given its routes, and leaves out the router and any shared expert.'
    if "transformers" in peers and device == "cuda":
        yield f'transformers runs outside a CUDA graph, so compare it with "{EAGER}".'
    yield from (f"Peer {name} was not run: {why}." for name, why in results.peers_not_run.items())
    if failed := sum(bool(cell.failures) for cell in results.cells):
        yield f"{failed} of moekern's {len(results.cells)} results FAILED their checks."
    else:
        yield "All of moekern's results passed their checks against float32 arithmetic."
