"""The ranks of an exchange, all in this process."""

import gc
from concurrent.futures import ThreadPoolExecutor

import moekern


class Team:
    """Threads on the CPU. On a GPU, streams that each get a share of the SMs."""

    def __init__(self, arrays, size):
        self.size, self._arrays, self._on_gpu = size, arrays, arrays.device == "cuda"
        if self._on_gpu:
            share = moekern.Context("cuda").info.workers // size
            self.contexts = [moekern.Context("cuda", max_sms=share) for _ in range(size)]
            self.streams = [arrays.torch.cuda.Stream() for _ in range(size)]
        else:
            self.contexts = [moekern.Context(threads=1) for _ in range(size)]

    def exchanges(self, *sizes, **options):
        """`sizes` are the experts, top_k, hidden and capacity."""
        transports = moekern.thread_transports(self.size)
        if self._on_gpu:
            transports, options = ["peer_memory"] * self.size, {"timeout": 1} | options
        made = [
            moekern.Exchange(rank, self.size, *sizes, context=context, transport=way, **options)
            for rank, (context, way) in enumerate(zip(self.contexts, transports, strict=True))
        ]
        moekern.connect(made)
        return made

    def run(self, work):
        """What `work(rank)` gives for each rank. On a GPU it must not wait for the device."""
        if not self._on_gpu:
            with ThreadPoolExecutor(self.size) as pool:
                return list(pool.map(work, range(self.size)))
        cuda, results = self._arrays.torch.cuda, []
        cuda.synchronize()
        gc.disable()  # dropping a handle waits for the device
        try:
            for rank, stream in enumerate(self.streams):
                with cuda.stream(stream):
                    results.append(work(rank))
        finally:
            gc.enable()
        cuda.synchronize()
        return results
