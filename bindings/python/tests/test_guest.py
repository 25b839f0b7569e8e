"""The binding leaves its host alone: Ctrl-C, exit, fork, and other threads' work on the GPU."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import cases
import moekern
import numpy as np
import pytest
from cases import EXPERTS, HIDDEN, TOP_K
from moekern._check.oracle import same_bits


def run_program(text, **environment):
    paths = [str(Path(__file__).parent), str(Path(moekern.__file__).parents[1])]
    program = "import cases, moekern, os, sys, threading, time\n" + textwrap.dedent(text)
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("pinned", [False, True])
def test_only_a_pinned_context_keeps_its_worker_to_one_processor(pinned):
    own, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    context = moekern.Context(threads=2, pinned=pinned)
    (worker,) = set(os.listdir("/proc/self/task")) - before
    assert len(os.sched_getaffinity(int(worker))) == (1 if pinned else len(own))
    assert os.sched_getaffinity(0) == own and context.info.workers == 2


@pytest.mark.parametrize("exception", [KeyboardInterrupt, SystemExit])
def test_a_signal_that_comes_while_the_library_works_comes_out_of_the_step(exception):
    def handler(*_):
        raise exception

    def transport(send, receive, _):
        receive[0][:] = send[0]
        # In the time that the experts take, so that it is due when the next transfer starts.
        signal.setitimer(signal.ITIMER_REAL, 0.002)

    layer = moekern.Layer(*cases.experts(), top_k=TOP_K, context=moekern.Context(threads=1))
    x, logits = cases.batch(2000)
    sizes = EXPERTS, TOP_K, HIDDEN, len(x)
    exchange = moekern.Exchange(0, 1, *sizes, context=layer.context, transport=transport)
    moekern.connect([exchange])
    found = signal.signal(signal.SIGALRM, handler)
    try:
        with pytest.raises(exception):
            layer(x, logits=logits, exchange=exchange)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, found)
    with pytest.raises(moekern.Error, match="the all-to-all of rank 0 gave 1"):
        exchange.check()


def test_python_may_exit_while_daemon_threads_make_steps():
    run_program("""
        import numpy as np
        context, started = moekern.Context(threads=1), threading.Semaphore(0)
        exchanges = [
            moekern.Exchange(rank, 2, 2, 1, 16, 1, context=context, transport=transport)
            for rank, transport in enumerate(moekern.thread_transports(2))
        ]
        moekern.connect(exchanges)

        def serve(exchange):
            while True:
                exchange.sum(np.ones((64, 4096), "i"))
                started.release()

        for exchange in exchanges:
            threading.Thread(target=serve, args=[exchange], daemon=True).start()
        started.acquire()
    """)


def test_a_forked_child_runs_the_layers_that_other_threads_were_running():
    run_program(
        """
        import signal
        layer, (x, logits) = moekern.Layer(*cases.experts(), top_k=2), cases.batch(20)
        workspace = moekern.Workspace(layer.scratch_size(20), layer.context)
        expected = layer(x, logits=logits).tobytes()

        def run():
            moekern.route(logits, 2)
            return layer(x, logits=logits, workspace=workspace).tobytes() == expected

        def serve():
            while run():
                pass

        threading.Thread(target=serve, daemon=True).start()
        for _ in range(30):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(not run())
            assert os.waitpid(child, 0)[1] == 0
        """,
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_no_thread_that_the_library_causes_takes_signals(device):
    run_program(f"""
        import re, signal
        before = set(os.listdir("/proc/self/task"))
        context = moekern.Context("{device}", threads=3)
        x, logits = map(context.upload, cases.batch(300))
        layer = moekern.Layer(*map(context.upload, cases.experts()[:2]), top_k=2, context=context)
        layer(x, logits=logits).numpy()
        started = set(os.listdir("/proc/self/task")) - before
        assert started and not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        for thread in started:
            status = open(f"/proc/self/task/{{thread}}/status").read()
            blocked = int(re.search(r"SigBlk:\\s*(\\w+)", status)[1], 16)
            assert all(blocked >> number - 1 & 1 for number in (signal.SIGTERM, signal.SIGINT))
    """)


def everything_on(gpu):
    """Objects of each kind, all used. Nothing else refers to them."""
    context = moekern.Context("cuda")
    layer = moekern.Layer(*map(gpu.put, cases.experts()), top_k=TOP_K, context=context)
    exchange = moekern.Exchange(0, 1, EXPERTS, TOP_K, HIDDEN, 37, context=context)
    moekern.connect([exchange])
    workspace = moekern.Workspace(layer.scratch_size(37), context)
    x, logits = map(gpu.put, cases.batch())
    layer(x, logits=logits, workspace=workspace)
    layer(x, logits=logits, exchange=exchange)
    return [context, layer, exchange, workspace, context.upload(np.zeros(9, "f"))]


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_finalisers_and_a_threads_end_leave_a_capture_alone(gpu, mode):
    torch = gpu.torch
    layer = moekern.Layer(*map(gpu.put, cases.experts()), top_k=TOP_K)
    x, logits = map(gpu.put, cases.batch())
    used, may_end, expected = threading.Event(), threading.Event(), []

    def other():
        objects = everything_on(gpu)
        expected.append(layer(x, logits=logits))
        used.set()
        may_end.wait(60)
        objects.clear()
        gc.collect()

    thread = threading.Thread(target=other)
    thread.start()
    assert used.wait(60)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        may_end.set()
        thread.join()
        y = layer(x, logits=logits)
    graph.replay()
    assert torch.equal(y, expected[0])


@pytest.mark.cuda
def test_dropping_and_growing_do_not_wait_for_the_device(gpu):
    torch = gpu.torch
    objects = everything_on(gpu)
    layer = moekern.Layer(*map(gpu.put, cases.experts()), top_k=TOP_K, context=objects[0])
    x, logits = map(gpu.put, cases.batch(4000))
    busy = torch.cuda.Stream()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(3_000_000_000)
    layer(x, logits=logits)
    del layer
    objects.clear()
    gc.collect(0)
    assert not busy.query()
    busy.synchronize()


@pytest.mark.cuda
def test_a_dropped_layers_memory_is_not_used_again_while_another_stream_reads_it(gpu):
    torch = gpu.torch
    parts, (x, logits) = cases.experts()[:2], map(gpu.put, cases.batch())
    layer = moekern.Layer(*map(gpu.put, parts), top_k=TOP_K)
    expected = gpu.get(layer(x, logits=logits))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        y = layer(x, logits=logits)
    del layer
    others = [x.new_zeros(part.shape) for part in parts for _ in range(8)]
    torch.cuda.synchronize()
    assert others and same_bits(gpu.get(y), expected)


@pytest.mark.cuda
def test_torchs_stream_ordered_allocator_serves_in_a_graph():
    run_program(
        """
        import torch, array_kinds
        put = array_kinds.TorchArrays("cuda").put
        layer = moekern.Layer(*map(put, cases.experts()), top_k=2)
        x, logits = map(put, cases.batch())
        y, graph = torch.empty_like(x), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # torch warns of any allocation that outlives this
            y.copy_(layer(x + 0, logits=logits + 0))
        graph.replay()
        assert torch.equal(y, layer(x, logits=logits))
        """,
        PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync",
    )
