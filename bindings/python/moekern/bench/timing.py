"""Times a list of calls: as one CUDA graph on a GPU, and in turn on the CPU."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from statistics import fmean, median
from typing import Protocol

import torch

Work = Callable[[], object]
Verdict = tuple[float | None, str | None]  # the error, and what is wrong, if anything

_RUNS = 2
_MIN_REPLAYS = {"cuda": 3, "cpu": 1}  # on the CPU, a replay of a peer can take many seconds
_MAX_REPLAYS = 25
# A GPU is timed in short bursts, since its power limit lowers the clock in long ones.
BURST_SECONDS = {"cuda": 0.015, "cpu": 1.0}
SUSTAINED_SECONDS = 2.0
_MAX_PAUSE_SECONDS = 0.2
_HOST_CALLS = 51


class Checker(Protocol):
    def poison(self) -> None: ...

    def check(self) -> Verdict: ...


def timing_device(name: str | None) -> torch.device:
    """The named device, or else the GPU if there is one, made ready for `Replay`."""
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch sees none")
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    # The default stream cannot be captured.
    if device.type == "cuda" and torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    return device


def capture(calls: Sequence[Work]) -> torch.cuda.CUDAGraph:
    # torch.cuda.graph would also empty the allocator's cache, for every graph.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        _call_all(calls)
    finally:
        graph.capture_end()
    return graph


def _call_all(calls: Sequence[Work]) -> None:
    for call in calls:
        call()


def seconds_of_each(calls: Sequence[Work], device: torch.device) -> list[float]:
    """Runs the calls back to back."""
    if device.type != "cuda":
        marks = [time.perf_counter()]
        for call in calls:
            call()
            marks.append(time.perf_counter())
        return [end - start for start, end in pairwise(marks)]
    events = [
        torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        for _ in range(len(calls) + 1)
    ]
    events[0].record()
    for call, event in zip(calls, events[1:], strict=True):
        call()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]


class Replay:
    """Calls recorded to be run again and again.

    With `launch`, the caller has recorded them, and that runs them all. `before` runs ahead of
    each replay, and is not timed. With `pause` the device cools before each run of replays.
    """

    def __init__(
        self,
        calls: Sequence[Work],
        device: torch.device,
        launch: Work | None = None,
        before: Work | None = None,
        pause: bool = True,
    ) -> None:
        self._calls = calls
        self._device = device
        self._before, self._pause = before, pause
        if launch is None and device.type == "cuda":
            calls[0]()  # peers compile and set themselves up on their first call
            launch = capture(calls).replay
        self._launch = launch or partial(_call_all, calls)

    def _seconds(self, replays: int) -> list[float]:
        if self._before:
            return seconds_of_each([self._before, self._launch] * replays, self._device)[1::2]
        return seconds_of_each([self._launch] * replays, self._device)

    def once(self) -> float:
        """Runs the calls once, which warms them up, and gives the seconds that took."""
        return self._seconds(1)[0]

    def us(self, estimate: float | None = None) -> float:
        """The median replay over the number of calls, in the better of two runs.

        `estimate` is the answer of `once`, if that has been called, and sets the number of replays.
        """
        burst, fewest = BURST_SECONDS[self._device.type], _MIN_REPLAYS[self._device.type]
        estimate, medians = estimate or self.once(), []
        for _ in range(_RUNS):
            replays = min(max(round(burst / estimate), fewest), _MAX_REPLAYS)
            if self._pause:
                time.sleep(min(replays * estimate, _MAX_PAUSE_SECONDS))
            estimate = median(self._seconds(replays))
            medians.append(estimate)
        return min(medians) / len(self._calls) * 1e6

    def sustained_us(self) -> float:
        """The mean time of a call in the second half of one long run of replays."""
        half = max(round(SUSTAINED_SECONDS / 2 / self.once()), 1)
        return fmean(self._seconds(2 * half)[half:]) / len(self._calls) * 1e6

    def checked(self, checker: Checker) -> tuple[float, float | None, str | None]:
        """The time of a call, the outputs' error, and what is wrong with them, if anything."""
        checker.poison()
        seconds = self.once()
        error, fault = checker.check()
        us = self.us(seconds)
        # A race may show only in one of the many replays that were timed.
        return us, error, fault or checker.check()[1]

    def checked_us(self, checker: Checker) -> float:
        us, _, fault = self.checked(checker)
        if fault:
            raise ArithmeticError(f"{fault}, in {us:.2f} µs")
        return us


def host_us_per_call(call: Work) -> float:
    """The median time for which a call outside a graph keeps the host, on a GPU.

    The call gives a status, or None.
    """
    seconds = []
    for _ in range(_HOST_CALLS):
        start = time.perf_counter()
        status = call()
        seconds.append(time.perf_counter() - start)
        if status:
            raise ValueError(f"the timed call gave status {status}")
    torch.cuda.synchronize()
    return median(seconds) * 1e6
