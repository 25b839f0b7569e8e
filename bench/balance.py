"""How well moekern.rebalance does on recorded loads: python -m bench.balance --loads FILE

FILE is a JSON object of lists of routes per expert. Lists whose keys differ only in "/c4/" and
"/github/" are one layer before and after a change of workload."""

import argparse
import functools
import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import moekern
import numpy as np
from moekern.bench.recorded import read_loads
from moekern.bench.report import markdown_table
from numpy.typing import NDArray

Loads = NDArray[np.float64]
Slots = NDArray[np.int64]
Policy = Literal["eplb", "refined"]

POLICIES: tuple[Policy, ...] = ("eplb", "refined")
SLACKS = (0.0, 0.01, 0.05)
BEFORE, AFTER = "/c4/", "/github/"
# An excess below this share of the bound is rounding, and no share of it can be shed.
NO_EXCESS = 1e-9


@dataclass(frozen=True)
class Layout:
    experts: int
    slots: int
    gpus: int
    nodes: int = 1
    groups: int = 1

    def place(self, load: Loads, policy: Policy, **options: Any) -> Slots:
        placed = moekern.rebalance(
            load, self.slots, self.groups, self.nodes, self.gpus, policy=policy, **options
        )
        slots: Slots = placed[0]
        return slots

    def hottest(self, load: Loads, slots: Slots) -> float:
        shares = (load / np.bincount(slots))[slots]
        return float(shares.reshape(self.gpus, -1).sum(1).max())

    def repeats(self, slots: Slots) -> int:
        """Further copies of an expert on a GPU that lacks another of its node's experts."""
        most = min(self.slots // self.gpus, self.experts // self.nodes)
        return sum(most - len(set(gpu)) for gpu in slots.reshape(self.gpus, -1))

    def cells(self) -> list[object]:
        return [self.experts, self.slots, self.gpus, self.nodes]


LAYOUTS = (
    *(Layout(64, *size) for size in ((64, 8), (72, 8), (80, 16), (96, 16), (96, 32), (128, 32))),
    Layout(64, 128, 64),
    *(Layout(64, *size, groups=8) for size in ((64, 8, 2), (72, 8, 2), (80, 16, 2), (80, 16, 4))),
    *(Layout(64, *size, groups=8) for size in ((96, 32, 4), (128, 32, 4), (128, 64, 8))),
    *(Layout(8, *size) for size in ((8, 4), (12, 4), (16, 4), (16, 8), (24, 8))),
    *(Layout(8, *size, groups=4) for size in ((12, 4, 2), (16, 8, 2))),
)
# DeepSeek-V3's prefill and decode layouts, then the most slots, with their layer counts.
TIMED = (
    (58, Layout(256, 288, 32, 4, 8)),
    (58, Layout(256, 288, 144)),
    (1, Layout(2048, 4096, 512)),
)


def node_bound(load: Loads, slots: int, gpus: int) -> float:
    """No GPU beats the mean, and one holds the largest replica with other slots to fill."""
    spare = slots - len(load)
    # Adding each replica to the busiest expert makes the largest one as small as it can be.
    counts = np.ones(len(load))
    for _ in range(spare):
        counts[np.argmax(load / counts)] += 1
    smallest = np.sort(np.repeat(load / (spare + 1), spare + 1))[: slots // gpus - 1]
    return float(max(load.sum() / gpus, (load / counts).max() + smallest.sum()))


def lower_bound(load: Loads, layout: Layout) -> float:
    """The least, over every way to deal whole groups evenly to nodes, of the worst node's bound."""
    groups = load.reshape(layout.groups, -1)
    slots, gpus = layout.slots // layout.nodes, layout.gpus // layout.nodes

    @functools.cache
    def deal(left: frozenset[int]) -> float:
        if not left:
            return 0.0
        first, *others = sorted(left)
        hands = ([first, *more] for more in combinations(others, len(groups) // layout.nodes - 1))
        return min(
            max(node_bound(groups[hand].ravel(), slots, gpus), deal(left.difference(hand)))
            for hand in hands
        )

    return deal(frozenset(range(layout.groups)))


def arrivals(before: Slots, after: Slots, gpus: int) -> float:
    """The share of slots whose weights must come from another GPU."""
    pairs = zip(before.reshape(gpus, -1), after.reshape(gpus, -1), strict=True)
    return sum(int(np.isin(new, old, invert=True).sum()) for old, new in pairs) / len(after)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n{markdown_table([header, *rows])}")


def balance_cells(cases: Loads) -> list[object]:
    """Each case is EPLB's hottest GPU, the refined one and the mean GPU, over the bound."""
    eplb, refined, mean = cases.T
    shed, excess = eplb - refined, eplb - 1
    room = excess > NO_EXCESS
    shares = [fmean(shed[room] / excess[room]), shed.sum() / excess.sum()] if room.any() else []
    ratios = (fmean(eplb), fmean(refined), fmean(1 / mean))
    return [
        f"{room.sum()} of {len(cases)}",
        *(f"{ratio:.4f}" for ratio in ratios),
        *([f"{share:.0%}" for share in shares] or ["-", "-"]),
    ]


def report_balance(loads: dict[str, Loads]) -> None:
    def case(load: Loads, layout: Layout) -> Loads:
        hottest = [layout.hottest(load, layout.place(load, policy)) for policy in POLICIES]
        bound = lower_bound(load, layout)
        return np.array([value / bound for value in (*hottest, load.sum() / layout.gpus)])

    cases = {
        layout: np.array(found)
        for layout in LAYOUTS
        if (found := [case(load, layout) for load in loads.values() if len(load) == layout.experts])
    }
    every = np.concatenate(list(cases.values()))
    rows = [[*layout.cells(), *balance_cells(found)] for layout, found in cases.items()]
    header = ["Experts", "Slots", "GPUs", "Nodes", "Cases with excess", "EPLB", "Refined"]
    print_table(
        "Hottest GPU over the lower bound, and the share of EPLB's excess that is shed",
        [*header, "Bound / mean GPU", "Shed, mean of cases", "Shed, in total"],
        [*rows, ["All", "", "", "", *balance_cells(every)]],
    )
    print(
        f"\nRefined is hotter than EPLB in {(every[:, 1] > every[:, 0] + NO_EXCESS).sum()} cases."
    )
    of_cases, in_total = balance_cells(every / every[:, 2:])[-2:]
    print(f"With the mean GPU as the bound, it sheds {of_cases} (mean) and {in_total} (total).")


def report_repeats(loads: dict[str, Loads]) -> None:
    cases = [(one, load) for one in LAYOUTS for load in loads.values() if len(load) == one.experts]
    rows = []
    for policy in POLICIES:
        repeats = [layout.repeats(layout.place(load, policy)) for layout, load in cases]
        rows.append([policy, f"{np.count_nonzero(repeats)} of {len(cases)}", sum(repeats)])
    print_table("Repeats of an expert on one GPU", ["Policy", "Cases with any", "Slots"], rows)


def report_moves(loads: dict[str, Loads]) -> None:
    shifts = [
        (layout, load, loads[key.replace(BEFORE, AFTER)])
        for layout in LAYOUTS
        for key, load in loads.items()
        if BEFORE in key and key.replace(BEFORE, AFTER) in loads and len(load) == layout.experts
    ]

    def measure(
        policy: Policy, layout: Layout, old: Loads, new: Loads
    ) -> list[tuple[float, float]]:
        before, fresh = layout.place(old, policy), layout.place(new, policy)
        kept = (layout.place(new, policy, previous=before, slack=slack) for slack in SLACKS)
        hottest = functools.partial(layout.hottest, new)
        return [
            (arrivals(before, after, layout.gpus), hottest(after) / hottest(fresh))
            for after in (before, fresh, *kept)
        ]

    if not shifts:
        return
    ways = ["not rebalanced", "afresh", *(f"previous, slack {slack:g}" for slack in SLACKS)]
    rows = []
    for policy in POLICIES:
        means = np.mean([measure(policy, *shift) for shift in shifts], axis=0)
        for way, (moved, hottest) in zip(ways, means, strict=True):
            rows.append([policy, way, f"{moved:.0%}", f"{hottest:.3f}"])
    print_table(
        f"When the load shifts from {BEFORE} to {AFTER} (means of {len(shifts)} cases)",
        ["Policy", "Placement", "Slots filled from another GPU", "Hottest GPU over afresh"],
        rows,
    )


def report_time() -> None:
    def timed(layout: Layout, load: Loads, policy: Policy, **options: Any) -> tuple[Slots, str]:
        start = time.thread_time()
        slots = layout.place(load, policy, **options)
        return slots, f"{(time.thread_time() - start) * 1000:.0f}"

    random = np.random.default_rng(0)
    rows = []
    for layers, layout in TIMED:
        old = random.lognormal(9, 0.7, (layers, layout.experts))
        new = old * random.lognormal(0, 0.3, old.shape)
        row = [layers, *layout.cells()]
        for policy in POLICIES:
            before, afresh = timed(layout, old, policy)
            row += [afresh, timed(layout, new, policy, previous=before, slack=0.01)[1]]
        rows.append(row)
    header = ["Layers", "Experts", "Slots", "GPUs", "Nodes"]
    print_table(
        "Milliseconds of one core, on log-normal loads",
        [*header, "EPLB", "with previous", "Refined", "with previous"],
        rows,
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.balance", description=__doc__)
    parser.add_argument("--loads", metavar="FILE", help="without it, only time is measured")
    path = parser.parse_args(arguments).loads
    try:
        keys = json.loads(Path(path).read_text()) if path else {}
        if not isinstance(keys, dict):
            raise ValueError(f"{path} must hold a JSON object of lists")
        loads = {key: np.array(read_loads(f"{path}:{key}")) for key in keys}
    except (OSError, ValueError) as reason:
        parser.error(str(reason))
    known = sorted({layout.experts for layout in LAYOUTS})
    for key, load in loads.items():
        if len(load) not in known:
            parser.error(f"{key} has {len(load)} experts; there are layouts only for {known}")
    if loads:
        report_balance(loads)
        report_repeats(loads)
        report_moves(loads)
    report_time()


if __name__ == "__main__":
    main()
