"""The exchange against one rank that holds all experts."""

import gc
import weakref

import moekern
import numpy as np
import pytest
from array_kinds import NumpyArrays
from cases import EXPERTS, HIDDEN, TOP_K, batch, experts, normal
from moekern._check import oracle
from moekern._check.oracle import same_bits
from ranks import Team

CAPACITY = 9
SIZES = (EXPERTS, TOP_K, HIDDEN, CAPACITY)
FP8 = "float8_e4m3fn"


class Spread:
    """A layer over a team, with a batch of so many `tokens` and all that a call needs."""

    def __init__(self, arrays, tokens, encoding="bf16", **options):
        self.team = team = Team(arrays, len(tokens))
        self.exchanges = team.exchanges(*SIZES, **options)
        parts, share = [arrays.put(part) for part in experts(encoding)], EXPERTS // team.size
        self.whole = moekern.Layer(*parts, top_k=TOP_K)
        self.layers, self.calls = [], []
        for rank, context in enumerate(team.contexts):
            own = [p if p is None else p[rank * share : (rank + 1) * share] for p in parts]
            layer = moekern.Layer(*own, top_k=TOP_K, ranks=team.size, context=context)
            x, logits = map(arrays.put, batch(tokens[rank], seed=rank))
            scratch = layer.scratch_size(CAPACITY, exchange=self.exchanges[rank])
            out, workspace = arrays.put(batch(tokens[rank])[0]), moekern.Workspace(scratch, context)
            self.layers.append(layer)
            self.calls.append({"x": x, "logits": logits, "out": out, "workspace": workspace})

    def step(self, rank):
        return self.layers[rank](**self.calls[rank], exchange=self.exchanges[rank])

    def results(self, arrays):
        """Each rank's output, beside the whole layer's."""
        for exchange, call in zip(self.exchanges, self.calls, strict=True):
            exchange.check()
            if len(call["x"]):
                expected = self.whole(call["x"], logits=call["logits"])
                yield arrays.get(call["out"]), arrays.get(expected)


@pytest.mark.parametrize(
    ("tokens", "encoding", "options"),
    [
        ((9, 4), "bf16", {}),
        ((1, 0, 7), "bf16", {"counts": "exact"}),
        ((5, 9), "fp8", {"payload": FP8}),
    ],
)
def test_a_spread_layer_has_the_bits_of_the_whole(arrays, tokens, encoding, options):
    spread = Spread(arrays, tokens, encoding, **options)
    spread.team.run(spread.step)
    assert all(same_bits(*pair) for pair in spread.results(arrays))
    layer = spread.layers[0]
    assert (layer.experts, layer.top_k, layer.hidden) == SIZES[:3]


@pytest.mark.parametrize(("encoding", "payload"), [("bf16", None), ("fp8", None), ("fp8", FP8)])
def test_float32_tokens_travel_rounded(encoding, payload):
    team, parts, share = Team(NumpyArrays(), 2), experts(encoding), EXPERTS // 2
    exchanges = team.exchanges(*SIZES, payload=payload)
    shared = moekern.Bank(*(part[0] for part in experts()[:2]))
    options = {"top_k": TOP_K, "identity_experts": 2, "shared": shared}
    x, logits = (normal((2, CAPACITY, side), 5, dtype="f") for side in (HIDDEN, EXPERTS + 2))

    def step(rank):
        own = [p if p is None else p[rank * share : (rank + 1) * share] for p in parts]
        layer = moekern.Layer(*own, **options, ranks=2, context=team.contexts[rank])
        return layer(x[rank], logits=logits[rank], exchange=exchanges[rank])

    for rank, y in enumerate(team.run(step)):
        assert same_bits(y, moekern.Layer(*parts, **options)(x[rank], logits=logits[rank]))


@pytest.mark.cuda
def test_float32_tokens_travel_rounded_on_a_gpu(gpu):
    spread = Spread(gpu, (9, 0, 4))
    for call in spread.calls:
        call["x"] = call["x"].float() * 1.001
        call["out"] = call["out"].float()
    spread.team.run(spread.step)
    assert [same_bits(*pair) for pair in spread.results(gpu)] == [True, True]


@pytest.mark.cuda
def test_a_refused_capture_leaves_float32_tokens_alone(gpu):
    torch, context = gpu.torch, moekern.Context("cuda")
    options = {"context": context, "transport": lambda *_: None, "counts": "exact"}
    exchange = moekern.Exchange(0, 1, *SIZES, **options)
    moekern.connect([exchange])
    layer = moekern.Layer(*map(gpu.put, experts()), top_k=TOP_K, context=context)
    workspace = moekern.Workspace(layer.scratch_size(CAPACITY, exchange=exchange), context)
    x, logits = map(gpu.put, batch(CAPACITY))
    x, graph = x.float(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before = x.clone()
        with pytest.raises(moekern.Error, match="being captured"):
            layer(x, logits=logits, out=x, exchange=exchange, workspace=workspace)
    graph.replay()
    assert torch.equal(x, before)


def test_lean_mode_rounds_once_more(arrays):
    spread = Spread(arrays, (9, 4), mode="lean")
    spread.team.run(spread.step)
    for y, expected in spread.results(arrays):
        assert 0 < oracle.error(y, expected.astype("d")) < oracle.BATCH_BOUND["bf16"]


@pytest.mark.cuda
def test_graphs_follow_their_inputs(gpu):
    spread, torch = Spread(gpu, (9, 4)), gpu.torch
    graphs = [torch.cuda.CUDAGraph() for _ in spread.layers]
    for rank, graph in enumerate(graphs):
        with torch.cuda.graph(graph, stream=spread.team.streams[rank]):
            spread.step(rank)
    for _ in range(3):
        for call in spread.calls:
            call["logits"].normal_()
        spread.team.run(lambda rank: graphs[rank].replay())
        assert all(same_bits(*pair) for pair in spread.results(gpu))


@pytest.mark.parametrize("payload", [None, FP8])
def test_dispatch_and_combine(arrays, payload):
    team, share = Team(arrays, 2), EXPERTS // 2
    exchanges = team.exchanges(*SIZES, payload=payload)
    x, logits = batch(13)
    x, x_scale = moekern.quantize(x) if payload else (x, None)
    weights, ids = moekern.route(logits, TOP_K)
    ids[1], ids[12, 0] = [0, 1, 2], -1  # a token that stays away from rank 1, and a route to nobody
    rows, shared = normal((13, TOP_K, HIDDEN), 5), normal((13, HIDDEN), 6)
    homes = [slice(9), slice(9, 13)]
    arrivals = [(ids // share == rank).any(1) for rank in range(2)]

    def own(rank):
        results = np.zeros((2 * CAPACITY, TOP_K, HIDDEN), rows.dtype)
        results[: arrivals[rank].sum()] = rows[arrivals[rank]]
        tokens = [a if a is None else a[homes[rank]] for a in (x, x_scale, ids, weights, shared)]
        return [
            arrays.put(a) for a in (*tokens, results.reshape(-1, HIDDEN), np.zeros_like(tokens[-1]))
        ]

    given = [own(rank) for rank in range(2)]
    outs = [each.empty_received(given[0][0]) for each in exchanges]

    def step(rank):
        x, x_scale, ids, weights, shared, results, y = given[rank]
        exchanges[rank].dispatch(x, ids, weights, x_scale=x_scale, out=outs[rank])
        return exchanges[rank].combine(results, weights, shared=shared, out=y)

    y = np.concatenate([arrays.get(part) for part in team.run(step)])
    whole = map(arrays.put, (rows.reshape(-1, HIDDEN), weights, ids))
    assert same_bits(y, arrays.get(moekern.combine(*whole, EXPERTS, shared=arrays.put(shared))))
    for rank, (out, came) in enumerate(zip(outs, arrivals, strict=True)):
        count, here = came.sum(), ids[came] // share == rank
        assert arrays.get(out.counts).tolist() == [came[home].sum() for home in homes]
        assert same_bits(arrays.get(out.x)[:count], x[came])
        assert (arrays.get(out.ids)[:count] == np.where(here, ids[came] % share, -1)).all()
        assert (arrays.get(out.ids)[count:] == -1).all()
        assert (arrays.get(out.weights)[:count] == weights[came] * here).all()
        if payload:
            assert same_bits(arrays.get(out.x_scale)[:count], x_scale[came])


@pytest.mark.parametrize("shape", [(5,), (2, 5)])
def test_sum_in_place(arrays, shape):
    team = Team(arrays, 3)
    exchanges = team.exchanges(*SIZES)
    loads = np.random.default_rng(0).integers(1 << 40, size=(3, *shape))
    own = [arrays.put(load.copy()) for load in loads]
    for total in team.run(lambda rank: exchanges[rank].sum(own[rank], out=own[rank])):
        assert (arrays.get(total) == loads.sum(0)).all()


def copy_to_self(send, receive, timeout):
    receive[0][:] = send[0]


def alone(context, transport=copy_to_self, **options):
    exchange = moekern.Exchange(0, 1, *SIZES, context=context, transport=transport, **options)
    exchange.connect([exchange.card])
    return exchange


def test_a_callback_gets_arrays_on_the_device_and_results_are_allocated(tensors):
    x, logits = map(tensors.put, batch(5))
    layer = moekern.Layer(*map(tensors.put, experts()), top_k=TOP_K)
    expected, (weights, ids) = tensors.get(layer(x, logits=logits)), moekern.route(logits, TOP_K)
    exchange, lean = alone(layer.context), alone(layer.context, mode="lean")
    gc.collect()  # the exchange alone keeps its callback
    assert same_bits(tensors.get(layer(x, logits=logits, exchange=exchange)), expected)
    got = lean.dispatch(x, ids, weights)
    y = lean.combine(layer(got.x, ids=got.ids, weights=got.weights), weights)
    assert same_bits(tensors.get(y), expected)
    assert exchange.sum(ids).tolist() == ids.tolist()


@pytest.mark.parametrize("kind", [OSError, KeyboardInterrupt])
def test_what_a_callback_raises_comes_out_of_the_step(kind):
    def broken(send, receive, timeout):
        raise kind(f"no link in {timeout} s")

    layer, (x, logits) = moekern.Layer(*experts(), top_k=TOP_K), batch(2)
    exchange = alone(layer.context, broken, timeout=0.25)
    with pytest.raises(kind, match=r"no link in 0\.25 s"):
        layer(x, logits=logits, out=x, exchange=exchange)
    assert not x.any()
    for later in (exchange.check, lambda: layer(x, logits=logits, exchange=exchange)):
        with pytest.raises(moekern.Error) as failure:
            later()
        assert failure.value.status == moekern.Status.PEER_FAILED


def test_a_silent_peer_fails_the_step(arrays):
    spread = Spread(arrays, (2, 2), timeout=0.02)
    with pytest.raises((TimeoutError, moekern.Error), match="rank 1"):
        spread.team.run(lambda rank: rank == 0 and spread.step(0))
        spread.exchanges[0].check()
    assert not arrays.get(spread.calls[0]["out"]).any()


def test_too_few_rows_to_receive_are_an_error():
    exchange, (x, logits) = alone(moekern.Context(threads=1)), batch(3)
    weights, ids = moekern.route(logits, TOP_K)
    with pytest.raises(moekern.Error, match="was sent 3 rows") as failure:
        exchange.dispatch(x, ids, weights, out=exchange.empty_received(x, 2))
    assert failure.value.status == moekern.Status.CAPACITY_EXCEEDED


def test_closing_frees_the_handle_and_may_be_repeated():
    with alone(moekern.Context(threads=1)) as exchange:
        exchange.check()
    exchange.close()
    with pytest.raises(moekern.Error) as failure:
        exchange.check()
    assert failure.value.status == moekern.Status.INVALID_HANDLE


def test_a_layer_sizes_its_scratch_for_each_exchange_and_keeps_none():
    context, (x, logits) = moekern.Context(threads=1), batch(1)
    layer = moekern.Layer(*experts(), top_k=TOP_K, context=context)
    expected = layer(x, logits=logits)
    for capacity in (1, 500):
        sizes = (*SIZES[:3], capacity)
        exchange = moekern.Exchange(0, 1, *sizes, context=context, transport=copy_to_self)
        moekern.connect([exchange])
        assert same_bits(layer(x, logits=logits, exchange=exchange), expected)
    reference, exchange = weakref.ref(exchange), None
    assert reference() is None


def test_replica_offset_moves_on_by_so_many_replicas(arrays):
    slots = np.arange(3 * EXPERTS, dtype="i").reshape(EXPERTS, 3)
    tables = {"replica_slots": arrays.put(slots), "replica_counts": arrays.put(slots[:, 0] * 0 + 3)}
    logits = arrays.put(batch(9)[1])
    plain, turned = (
        arrays.get(moekern.route(logits, TOP_K, replica_offset=offset, **tables)[1])
        for offset in (0, 4)
    )
    assert (turned == plain // 3 * 3 + (plain + 4) % 3).all()


BAD_OPTIONS = {
    "rank is 2; it must be from 0 to 1": {"rank": 2},
    "ranks is '2'; it must be an integer": {"ranks": "2"},
    "ranks is 4, but must divide the 6 experts": {"ranks": 4},
    "capacity is -1": {"capacity": -1},
    "context is None": {"context": None},
    "transport is 'mpi'; it must be 'peer_memory', 'nccl' or a function": {"transport": "mpi"},
    "options.transport": {"transport": "peer_memory"},
    "dtype is 'int32'": {"dtype": "int32"},
    "payload is 'fp8'": {"payload": "fp8"},
    "payload_scales is 3": {"payload_scales": 3},
    "mode is 'fast'": {"mode": "fast"},
    "counts is None": {"counts": None},
    "route_capacity is 0": {"route_capacity": 0},
    "nccl_comm": {"nccl_comm": 4096},
    "timeout is 0; it must be above 0": {"timeout": 0},
    "timeout is nan": {"timeout": float("nan")},
    "timeout is 3000000": {"timeout": 3_000_000},
}


def unconnected(**changes):
    options = dict(zip(("experts", "top_k", "hidden", "capacity"), SIZES, strict=True))
    options |= {"rank": 0, "ranks": 2, "context": moekern.Context(threads=1)}
    return moekern.Exchange(**options | {"transport": copy_to_self} | changes)


@pytest.mark.parametrize("message", BAD_OPTIONS)
def test_a_bad_option_is_refused(message):
    with pytest.raises(moekern.Error, match=message):
        unconnected(**BAD_OPTIONS[message])


def test_bad_calls_are_refused_and_leave_the_exchange_usable():
    first, second = unconnected(), unconnected(rank=1)
    layer, (x, logits) = moekern.Layer(*experts(), top_k=TOP_K, ranks=2), batch(2)
    weights, ids = moekern.route(logits, TOP_K)
    calls = {
        "cards has type bytes; it must be a list": lambda: first.connect(first.card),
        r"cards\[1\] is b'x'; it must be the 512": lambda: first.connect([first.card, b"x"]),
        "capacity": lambda: moekern.connect([first, unconnected(rank=1, capacity=3)]),
        r"exchanges\[1\] has type NoneType": lambda: moekern.connect([first, None]),
        "exchange_count is 0": lambda: moekern.connect([]),
        "not connected": lambda: first.dispatch(x, ids, weights),
        "out has type tuple": lambda: first.dispatch(x, ids, weights, out=()),
        "it must have 1 or 2 dimensions": lambda: first.sum(ids[None]),
        "exchange has type str": lambda: layer(x, logits=logits, exchange="nccl"),
        "must be given for a layer of 2 ranks": lambda: layer(x, logits=logits),
        "replica_offset is -1": lambda: moekern.route(logits, TOP_K, replica_offset=-1),
    }
    for message, call in calls.items():
        with pytest.raises(moekern.Error, match=message):
            call()
    moekern.connect([first, second])
