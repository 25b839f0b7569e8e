"""Who gets which workspace: threads, streams and CUDA graphs."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import cases
import moekern
import pytest
from cases import TOP_K
from moekern._check.oracle import same_bits
from moekern._devices import CPU
from moekern._workspace import borrow_workspace

MAIN, SIDE, CAPTURE, BRANCH = 1, 2, 3, 4  # streams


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


class Lender:
    """Borrows workspaces on the CPU, as calls on CUDA streams would."""

    def __init__(self):
        self.context = moekern.Context(threads=1)
        self.captured = set()
        self.capturing = False

    def eager(self, stream, size):
        self.capturing = False
        return borrow_workspace(self.context, stream, size, self.captured)

    def capture(self, stream, size):
        self.capturing = True
        return borrow_workspace(self.context, stream, size, self.captured)


@pytest.fixture
def lender(monkeypatch):
    lender = Lender()
    monkeypatch.setattr(CPU, "is_capturing", lambda: lender.capturing)
    return lender


def test_streams_and_threads_get_a_workspace_each(lender):
    first = lender.eager(MAIN, 100)
    assert lender.eager(MAIN, 50) is first
    assert lender.eager(SIDE, 50) is not first
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lender.eager, MAIN, 50).result() is not first


def test_an_outgrown_workspace_is_freed_unless_a_graph_has_it(lender):
    outgrown = weakref.ref(lender.eager(MAIN, 100))
    warm = weakref.ref(lender.eager(MAIN, 200))
    assert outgrown() is None
    assert lender.capture(CAPTURE, 200) is warm()
    assert lender.eager(MAIN, 100) is not warm()
    lender.eager(MAIN, 1000)
    lender.capture(CAPTURE, 1000)
    gc.collect()
    assert warm() is not None
    lender.captured.clear()
    assert warm() is None


def test_a_graph_with_its_own_warm_up_has_its_own_workspace(lender):
    lender.eager(SIDE, 100)
    first = lender.capture(CAPTURE, 100)
    assert lender.capture(CAPTURE, 10) is first
    lender.eager(SIDE, 100)
    assert lender.capture(CAPTURE, 100) is not first


def test_one_warm_up_serves_every_later_capture_that_fits(lender):
    large = lender.eager(MAIN, 1000)
    lender.capture(CAPTURE, 1000)
    lender.eager(MAIN, 10)
    lender.capture(CAPTURE, 10)
    assert lender.capture(CAPTURE, 500) is large
    with pytest.raises(moekern.Error, match="no workspace of 1001 bytes"):
        lender.capture(CAPTURE, 1001)


def test_branches_of_a_graph_never_share(lender):
    lender.eager(MAIN, 100)
    trunk = lender.capture(CAPTURE, 100)
    with pytest.raises(moekern.Error, match="before capturing"):
        lender.capture(BRANCH, 100)
    assert lender.eager(MAIN, 100) is not trunk
    lender.eager(SIDE, 100)
    assert lender.capture(CAPTURE, 100) is not lender.capture(BRANCH, 100)


def test_nothing_is_created_or_destroyed_during_capture(lender):
    parts = cases.experts()
    layer, weights = moekern.Layer(*parts), weakref.ref(parts[1])
    lender.capturing = True
    with pytest.raises(moekern.Error, match="during graph capture"):
        moekern.Workspace(16, lender.context)
    del layer, parts
    assert weights() is not None
    lender.capturing = False
    moekern.Workspace(16, lender.context)
    assert weights() is None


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
        run(index)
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
