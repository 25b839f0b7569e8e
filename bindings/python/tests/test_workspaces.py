"""Who gets which workspace: threads, streams and CUDA graphs."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import cases
import moekern
import numpy as np
import pytest
from cases import TOP_K
from moekern import _graphs
from moekern._check.oracle import same_bits


def test_a_workspace_of_the_stated_size_serves_smaller_batches(arrays):
    layer = moekern.Layer(*map(arrays.put, cases.experts()), top_k=TOP_K)
    workspace = moekern.Workspace(layer.scratch_size(64), layer.context)
    assert workspace.bytes == layer.scratch_size(64, TOP_K)
    for tokens in (64, 5):
        x, logits = map(arrays.put, cases.batch(tokens))
        y = layer(x, logits=logits, workspace=workspace)
        assert same_bits(arrays.get(y), arrays.get(layer(x, logits=logits)))


def test_threads_share_a_layer(arrays):
    layer = moekern.Layer(*map(arrays.put, cases.experts()), top_k=TOP_K)
    batches = [list(map(arrays.put, cases.batch(20 + seed, seed))) for seed in range(32)]

    def run(batch):
        return arrays.get(layer(batch[0], logits=batch[1])).tobytes()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, batches)) == list(map(run, batches))


def scratch_allocations(monkeypatch, device):
    """Grows by a weak reference for each."""
    made, allocate = [], device.allocate

    def noting(size):
        memory, address = allocate(size)
        made.append(weakref.ref(memory))
        return memory, address

    monkeypatch.setattr(device, "allocate", noting)
    return made


def test_scratch_is_kept_for_later_calls_and_threads_until_it_is_outgrown(arrays, monkeypatch):
    context = moekern.Context(arrays.device, threads=1)
    layer = moekern.Layer(*map(arrays.put, cases.experts()), top_k=TOP_K, context=context)
    made = scratch_allocations(monkeypatch, context._device)

    def run(tokens):
        x, logits = map(arrays.put, cases.batch(tokens))
        layer(x, logits=logits)

    run(50)
    for _ in range(5):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(run, 20).result()
    assert len(made) == 1
    run(500)
    assert [memory() is not None for memory in made] == [False, True]


def test_workspaces_that_come_and_go_leave_nothing(arrays, monkeypatch):
    context = moekern.Context(arrays.device, threads=1)
    layer = moekern.Layer(*map(arrays.put, cases.experts()), top_k=TOP_K, context=context)
    made = scratch_allocations(monkeypatch, context._device)
    x, logits = map(arrays.put, cases.batch(5))
    for _ in range(20):
        layer(x, logits=logits, workspace=moekern.Workspace(layer.scratch_size(5), context))
    assert len(made) == 20 and not any(memory() is not None for memory in made)
    assert len(context._kept) == 1


def test_a_workspace_wraps_the_callers_memory(arrays):
    layer = moekern.Layer(*map(arrays.put, cases.experts()), top_k=TOP_K)
    x, logits = map(arrays.put, cases.batch(20))
    expected, count = arrays.get(layer(x, logits=logits)), -(-layer.scratch_size(20) // 32)
    memory = arrays.put(np.full((count + 2, 8), np.nan, "f"))
    workspace = moekern.Workspace.wrap(memory[1:-1])
    assert workspace.bytes == 32 * count
    for _ in range(2):
        memory[...] = np.nan
        assert same_bits(arrays.get(layer(x, logits=logits, workspace=workspace)), expected)
        untouched = np.isnan(arrays.get(memory))
        assert untouched[[0, -1]].all() and not untouched.all()
    with pytest.raises(moekern.Error, match="scratch"):
        layer(x, logits=logits, workspace=moekern.Workspace.wrap(memory[:1]))


def test_a_workspace_keeps_what_it_wraps_alive():
    memory = np.empty(64, "B")
    kept, workspace = weakref.ref(memory), moekern.Workspace.wrap(memory)
    del memory
    assert kept() is not None
    del workspace
    assert kept() is None


UNFIT_MEMORY = {
    "has type int": 64,
    "must be dense": np.empty((4, 32), "B")[:, :16],
    "aligned to 16": np.empty(64, "B")[1:],
    "is read-only": np.frombuffer(bytes(64), "B"),
}


@pytest.mark.parametrize("message", UNFIT_MEMORY)
def test_unfit_memory_is_not_wrapped(message):
    with pytest.raises(moekern.Error, match=f"memory .*{message}"):
        moekern.Workspace.wrap(UNFIT_MEMORY[message])


def test_a_workspace_of_another_context_is_refused():
    layer, (x, logits) = moekern.Layer(*cases.experts(), top_k=TOP_K), cases.batch(5)
    workspace = moekern.Workspace(layer.scratch_size(5), moekern.Context(threads=1))
    with pytest.raises(moekern.Error, match="workspace is of another context"):
        layer(x, logits=logits, workspace=workspace)


@pytest.mark.cuda
def test_graphs_need_no_warm_up_and_leave_nothing(gpu):
    torch = gpu.torch
    context = moekern.Context("cuda")
    layer = moekern.Layer(*map(gpu.put, cases.experts()), top_k=TOP_K, context=context)
    x, logits = map(gpu.put, cases.batch(2000))
    out, held = torch.empty_like(x), []
    for _ in range(50):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            layer(x, logits=logits, out=out)
        out.zero_()
        graph.replay()
        torch.cuda.synchronize()
        held.append((torch.cuda.memory_reserved(), len(_graphs._graphs)))
    assert same_bits(gpu.get(out), gpu.get(layer(x, logits=logits)))
    assert held[-1][0] <= max(reserved for reserved, _ in held[:5])
    assert held[-1][1] <= held[0][1] + 3


@pytest.mark.cuda
def test_a_graph_keeps_the_workspace_that_it_was_given_and_no_longer(gpu):
    torch = gpu.torch
    layer = moekern.Layer(*map(gpu.put, cases.experts()), top_k=TOP_K)
    x, logits = map(gpu.put, cases.batch(100))
    workspace = moekern.Workspace(layer.scratch_size(100), layer.context)
    graph, alive = torch.cuda.CUDAGraph(), weakref.ref(workspace)
    with torch.cuda.graph(graph):
        layer(x, logits=logits, workspace=workspace)
    del workspace
    graph.replay()
    layer.context.synchronize()
    assert alive() is not None
    del graph
    deadline = time.monotonic() + 30  # the driver tells of it from a thread of its own
    while alive() is not None and time.monotonic() < deadline:
        layer.context.synchronize()
    assert alive() is None


@pytest.mark.cuda
def test_the_branches_of_a_graph_share_no_workspace(gpu):
    torch = gpu.torch
    layer = moekern.Layer(*map(gpu.put, cases.experts()), top_k=TOP_K)
    batches = [list(map(gpu.put, cases.batch(512, seed))) for seed in range(2)]
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        trunk = torch.cuda.current_stream()
        side.wait_stream(trunk)
        outputs = [layer(batches[0][0], logits=batches[0][1])]
        with torch.cuda.stream(side):
            outputs.append(layer(batches[1][0], logits=batches[1][1]))
        trunk.wait_stream(side)
    for _ in range(20):
        graph.replay()
        for (x, logits), output in zip(batches, outputs, strict=True):
            assert torch.equal(output, layer(x, logits=logits))


@pytest.mark.cuda
@pytest.mark.parametrize("encoding", ["bf16", "fp8"])
def test_a_graph_survives_a_larger_call(gpu, encoding):
    torch = gpu.torch
    parts = [gpu.put(part) for part in cases.experts(encoding)]
    layer = moekern.Layer(*parts, top_k=TOP_K)
    x, logits = map(gpu.put, cases.batch(8))

    def whole_and_staged():
        weights, ids = moekern.route(logits, TOP_K)
        return layer(x, logits=logits), cases.run_stages(x, parts, ids, weights).y

    whole_and_staged()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = whole_and_staged()

    many, many_logits = map(gpu.put, cases.batch(4096, seed=9))
    expected = gpu.get(layer(many, logits=many_logits)[:8])
    gc.collect()
    torch.cuda.empty_cache()
    x.copy_(many[:8])
    logits.copy_(many_logits[:8])
    graph.replay()
    assert all(same_bits(gpu.get(output), expected) for output in outputs)


@pytest.mark.cuda
def test_two_graphs_and_eager_calls_on_three_streams(gpu):
    torch = gpu.torch
    layer = moekern.Layer(*map(gpu.put, cases.experts()), top_k=TOP_K)
    batches = [list(map(gpu.put, cases.batch(512, seed))) for seed in range(3)]
    outputs = [torch.empty_like(x) for x, _ in batches]

    def run(index):
        return layer(batches[index][0], logits=batches[index][1], out=outputs[index])

    expected = [gpu.get(run(index)) for index in range(3)]
    jobs = [lambda: run(0)]
    for index in (1, 2):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run(index)
        jobs.append(graph.replay)

    streams = [torch.cuda.Stream() for _ in jobs]
    results = []
    torch.cuda.synchronize()
    for _ in range(20):
        for job, stream, output, wanted in zip(jobs, streams, outputs, expected, strict=True):
            with torch.cuda.stream(stream):
                output.zero_()
                job()
                results.append((output.clone(), wanted))
    torch.cuda.synchronize()
    assert all(same_bits(gpu.get(found), wanted) for found, wanted in results)


@pytest.mark.cuda
def test_calls_wait_for_the_current_streams_earlier_work(gpu):
    torch = gpu.torch
    layer = moekern.Layer(*map(gpu.put, cases.experts()), top_k=TOP_K)
    x, logits = map(gpu.put, cases.batch())
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        expected = gpu.get(layer(x, logits=logits))
        torch.cuda._sleep(100_000_000)
        found = gpu.get(layer(late.copy_(x), logits=logits))
    assert same_bits(found, expected)
