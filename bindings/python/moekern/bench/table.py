"""What a benchmark with a table of its own needs: options, and a table that outlives a failure."""

import argparse
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from .._errors import Error
from .command import add_device_arguments
from .grid import parse_counts
from .library import Library
from .results import Ceilings, CellResult
from .runner import Peers, Setup, Trial
from .workload import Batch

Figures = Iterable[str | float | bool | None]  # a bool says whether a target is met


class Options(Setup):
    """The command line, given the names that --only takes and the default tokens and formats.

    `add_more` adds a table's own options, whose values are then in `arguments`.
    """

    def __init__(
        self,
        argv: Sequence[str] | None,
        description: str,
        names: Collection[str] = (),
        tokens: str = "",
        formats: Sequence[str] = (),
        add_more: Callable[[argparse.ArgumentParser], None] = lambda _: None,
    ) -> None:
        parser = argparse.ArgumentParser(description=f"{description} Exits with 1 if a cell fails.")
        add = parser.add_argument
        if names:
            add("--only", nargs="+", choices=names, help="default: all")
        if tokens:
            add("--tokens", metavar="LIST", default=tokens, help=f"default: {tokens}")
        add_device_arguments(add)
        if formats:
            add("--formats", nargs="+", choices=formats, help="default: all")
        add_more(parser)
        self.arguments = arguments = parser.parse_args(argv)
        self.refuse = parser.error
        self.names: list[str] = list(arguments.only or names) if names else []
        self.formats: Sequence[str] = getattr(arguments, "formats", None) or formats
        try:
            self.tokens = parse_counts(arguments.tokens) if tokens else []
            super().__init__(arguments, threads=getattr(arguments, "threads", 0))
        except (ValueError, Error) as error:
            parser.error(str(error))
        info = self.context.info
        print(f"{info.name}, {info.kernels} kernels. Times are µs per call.")

    def print_ceilings(self) -> Ceilings | None:
        if ceilings := self.measure_ceilings():
            print(ceilings)
        return ceilings


class Table:
    """Prints each row as it comes. `columns` has the titles and their widths."""

    def __init__(self, columns: Sequence[tuple[str, int]]) -> None:
        self._widths = [width for _, width in columns]
        self._places: list[str] = []
        self.failed = False
        self.met: list[bool] = []  # of each target so far
        self.row(title for title, _ in columns)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Reports a failure within, under the names of all the attempts that it lies in."""
        self._places.append(what)
        try:
            yield
        except Exception as error:  # torch and cuBLAS fail in many ways
            self.fail(f"{error!r:.600}")
        finally:
            self._places.pop()

    def fail(self, fault: str) -> None:
        self.failed = True
        print(f"FAILED: {', '.join(self._places)}: {fault}", flush=True)

    def sweep(
        self,
        labels: list[str],
        tokens: Iterable[int],
        set_up: Callable[[], Callable[[int], Figures]],
    ) -> None:
        """A row for each count of tokens: `labels`, the count, and `set_up()(count)`."""
        with self.attempt(" in ".join(labels)):
            figures = set_up()
            for count in tokens:
                with self.attempt(f"at {count}"):
                    self.row([*labels, count, *figures(count)])

    def time(self, what: str, measure: Callable[..., float], *arguments: object) -> float | None:
        with self.attempt(what):
            return measure(*arguments)
        return None

    def time_layer(
        self,
        library: Library,
        batches: Sequence[Batch],
        ceilings: Ceilings | None,
        peers: Peers | None = None,
    ) -> CellResult:
        """The plain layer and its peers, as `moekern bench` measures them."""
        trial = Trial(library, batches)
        with self.attempt("plain layer"):
            trial.time_layer(ceilings)
            if trial.result.failures:
                raise ArithmeticError(*trial.result.failures)
        if peers:
            trial.time_peers(peers)
            for failure in trial.result.peer_failures:
                print(f"Peer skipped: {', '.join(self._places)}: {failure}", flush=True)
        return trial.result

    def row(self, values: Figures) -> None:
        name, *texts = map(self._text, values)
        cells = [text.rjust(width) for text, width in zip(texts, self._widths[1:], strict=True)]
        print(name.ljust(self._widths[0]), *cells, flush=True)

    def _text(self, value: object) -> str:
        if isinstance(value, bool):
            self.met.append(value)
            return "yes" if value else "NO"
        return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)
