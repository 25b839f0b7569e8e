"""Whole runs on the CPU, with tiny shapes."""

import re
import sys
from dataclasses import replace
from functools import partial

import moekern
import pytest
import torch
from moekern.bench import ACTIVATIONS, FORMATS, timing
from moekern.bench.grid import SHAPES, Cell, Shape, parse_shape
from moekern.bench.library import Library
from moekern.bench.reference import Reference, route
from moekern.bench.results import Results
from moekern.bench.runner import Peer, Peers
from moekern.bench.workload import make_batches, make_weights

from bench.__main__ import main
from bench.peers import MODULES, load_peers
from bench.peers.__main__ import SHAPES as EVERY_PEERS_SHAPES

CPU = torch.device("cpu")
GROUPED = Shape("grouped", 256, 144, 16, 4, "fp8", groups=4, top_groups=2, scale=2.5)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setitem(timing.BURST_SECONDS, "cpu", 0)
    monkeypatch.setitem(SHAPES, GROUPED.name, GROUPED)

    def run(options):
        saved = tmp_path / "run.json"
        status = main(["--device", "cpu", "--threads", "1", "--json", str(saved), *options.split()])
        return status, Results.load(saved).cells

    return run


@pytest.mark.parametrize("shape", ["64,32,8,2,f32", "64,32,8,2,bf16", "grouped"])
def test_layer_and_stages_pass_their_checks(bench, shape):
    status, cells = bench(f"--shape {shape} --tokens 1,9 --stages --peers none")
    assert [cell.failures for cell in cells] == [[], []]
    assert status == 0
    stages = {"route", "align", "gate_up", "down", "combine"}
    assert set(cells[1].stages_us) == (stages | {"quantize"} if shape == "grouped" else stages)


def test_a_sustained_time_is_of_the_second_half_of_its_run(bench, monkeypatch, capsys):
    def slowing_down(calls, device):
        for call in calls:
            call()
        return [0.25 if index < 4 else 0.5 for index in range(len(calls))]

    monkeypatch.setattr(timing, "seconds_of_each", slowing_down)
    options = "--shape 64,32,4,2,f32 --tokens 1 --peers none"
    assert bench(options)[1][0].sustained_us is None
    _, (cell,) = bench(f"{options} --sustained")
    assert (cell.us, cell.sustained_us) == (0.25e6 / 16, 0.5e6 / 16)
    assert re.search(r"sustained / burst +uniform +2\.00", capsys.readouterr().out)


@pytest.mark.parametrize("name", FORMATS)
def test_a_shape_takes_every_format(bench, name):
    status, (cell,) = bench(f"--shape 256,144,8,2,{name} --tokens 8 --stages --peers none")
    assert (status, cell.failures) == (0, [])
    assert ("quantize" in cell.stages_us) == (
        name in ("fp8", "fp8-channel", "fp8-ue8m0", "mxfp4-a8", "int4-a8")
    )


@pytest.mark.parametrize("name", ["q4_k_m", "gguf-mxfp4", "int8", "mxfp8"])
def test_a_shape_takes_the_formats_that_run_in_place(bench, name):
    status, (cell,) = bench(f"--shape 256,256,8,2,{name} --tokens 8 --stages --peers none")
    assert (status, cell.failures) == (0, []) and "gate_up" in cell.stages_us


def test_a_shape_must_have_whole_blocks(bench, capsys):
    with pytest.raises(SystemExit):
        bench("--shape 256,128,8,2,q4_k_m")
    assert "a row has 128 weights; gguf_q6_k needs a multiple of 256" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out: out.mul_(1.01), "the error"),
        (lambda out: out[-1].mul_(1.009), "a row's error"),
        (lambda out: out[1].fill_(torch.nan), "not finite"),
    ],
)
def test_a_wrong_output_fails_the_run_but_does_not_end_it(bench, monkeypatch, spoil, message):
    right_layer = Library.layer

    def layer(self, tokens):
        call, size = right_layer(self, tokens)
        return (call if tokens == 1 else lambda batch: (call(batch), spoil(batch.out))), size

    monkeypatch.setattr(Library, "layer", layer)
    status, (spoiled, right) = bench("--shape 64,512,2,1,bf16 --tokens 20,1 --peers none")
    assert status == 1
    assert message in spoiled.failures[0]
    assert right.passed_us


def test_a_refused_shape_fails_the_run_but_does_not_end_it(bench, monkeypatch):
    monkeypatch.setitem(SHAPES, "odd", Shape("odd", 60, 32, 4, 2, "f32"))
    status, cells = bench("--shape odd --shape 64,32,4,2,f32 --tokens 1 --peers none")
    assert (status, [bool(cell.failures) for cell in cells]) == (1, [True, False])


def test_failing_peers_are_skipped(bench, monkeypatch):
    peers = {
        "raises": Peer("", lambda library, batches: lambda batch: 1 / 0),
        "idle": Peer("", lambda library, batches: lambda batch: None),
        "right": Peer("", lambda library, batches: library.layer(1)[0]),
    }
    monkeypatch.setattr("bench.peers.load_peers", lambda *_: Peers(peers))
    status, (cell,) = bench("--shape 64,32,4,2,f32 --tokens 1")
    assert (status, list(cell.peers_us)) == (0, ["right"])
    assert [failure.split(":")[0] for failure in cell.peer_failures] == ["raises", "idle"]


def ours(library, batches):
    return library.layer(len(batches[0].x))[0]


def scaled(factor):
    def prepare(library, batches):
        call = ours(library, batches)
        return lambda batch: (call(batch), batch.out.mul_(factor))

    return prepare


def test_a_peer_counts_at_its_fastest_right_configuration(bench, monkeypatch, capsys):
    def prepare(*cell):
        right, wrong = partial(ours, *cell), partial(scaled(2), *cell)
        return {"a": right, "wrong": wrong, "raises": lambda: 1 / 0, "b": right, "c": right}

    times = iter([10.0, 30.0, 20.0, 25.0])
    monkeypatch.setattr(timing.Replay, "us", lambda *_: next(times))
    monkeypatch.setattr("bench.peers.load_peers", lambda *_: Peers({"p": Peer("", prepare)}))
    status, (cell,) = bench("--shape 64,32,4,2,f32 --tokens 1")
    assert (status, cell.peers_us, cell.peer_variants) == (0, {"p": 20.0}, {"p": "b"})
    assert [failure.split(": ")[1] for failure in cell.peer_failures] == ["wrong", "raises"]
    printed = capsys.readouterr().out
    assert "at their best: p (b)" in printed and "not run" not in printed


def test_only_a_peer_with_fp8_activations_gets_their_bound(bench, monkeypatch):
    plain = Peer("", scaled(1.04), ["mxfp4"])
    coarse = replace(plain, precision="fp8")
    peers = {"plain": plain, "coarse": coarse, "wrong": replace(coarse, prepare=scaled(1.2))}
    monkeypatch.setattr("bench.peers.load_peers", lambda *_: Peers(peers))
    _, (cell,) = bench("--shape 64,32,4,2,mxfp4 --tokens 1")
    assert (list(cell.peers_us), len(cell.peer_failures)) == (["coarse"], 2)


def test_a_peer_covers_only_the_recipes_that_it_names():
    plain, shape = Peer("", ours), Shape("", 64, 32, 4, 2, "bf16")
    shapes = [shape, replace(shape, biases=True), replace(shape, activation="gpt-oss")]
    assert [plain.covers(each) for each in shapes] == [True, False, False]
    assert all(map(replace(plain, activations=ACTIVATIONS, biases=True).covers, shapes))


def test_peers_that_were_not_run_are_named_with_the_reason(bench, monkeypatch, capsys, tmp_path):
    loaded = {"right": Peer("", ours), "other": Peer("", ours, ["int4"])}
    loaded["broken"] = Peer("", lambda *_: 1 / 0)
    monkeypatch.setattr("bench.peers.load_peers", lambda *_: Peers(loaded, {"absent": "no file"}))
    bench(f"--shape 64,32,4,2,f32 --tokens 1,2 --markdown {tmp_path}/run.md")
    printed = capsys.readouterr().out
    main(["--report", str(tmp_path / "run.json")])
    for text in (printed, capsys.readouterr().out, (tmp_path / "run.md").read_text()):
        assert [line for line in text.splitlines() if "not run" in line] == [
            "Peer absent was not run: no file.",
            "Peer other was not run: it covers none of these layers (its formats: int4).",
            "Peer broken was not run: it failed: ZeroDivisionError('division by zero').",
        ]


@pytest.mark.parametrize(
    ("name", "package"), [("sonic", "sonicmoe"), ("humming", "humming"), ("humming-a8", "humming")]
)
def test_a_missing_package_is_the_reason(monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"bench.peers.{MODULES['cuda'][name]}", raising=False)
    peers = load_peers("cuda", name)
    assert (peers.loaded, list(peers.not_run([]))) == ({}, [name])
    assert "ModuleNotFoundError" in peers.missing[name] and package in peers.missing[name]


@pytest.mark.parametrize(
    ("options", "on_gpu", "shapes"),
    [
        ("", True, list(EVERY_PEERS_SHAPES)),
        ("--shape olmoe", True, ["olmoe"]),
        ("", False, []),
        ("--device cpu", True, []),
    ],
)
def test_bench_peers_has_its_own_default_shapes_on_a_gpu(monkeypatch, options, on_gpu, shapes):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: on_gpu)
    monkeypatch.setattr("moekern.bench.command.run", lambda given, _: given.shape == shapes)
    assert main(options.split(), EVERY_PEERS_SHAPES) == 0
    formats = {parse_shape(s).format for s in EVERY_PEERS_SHAPES}
    assert formats == {"bf16", "fp8", "mxfp4", "int4", "mxfp4-a8", "int4-a8"}


def test_transformers_is_timed(bench):
    pytest.importorskip("transformers")
    _, (cell,) = bench("--shape 64,32,4,2,f32 --tokens 3")
    assert list(cell.peers_us) == ["hf-eager", "hf-grouped_mm", "hf-batched_mm"]


def test_skewed_routing_follows_the_loads_repeated_over_the_experts():
    shape = Shape("", 16, 16, 6, 1, "f32")
    logits = make_batches(Cell(shape, "skewed", 20000), [3, 1, 0], CPU)[0].logits
    shares = route(make_weights(shape, CPU), logits).ids.flatten().bincount(minlength=6) / 20000
    assert shares.tolist() == pytest.approx([3 / 8, 1 / 8, 0] * 2, abs=0.01)


@pytest.mark.parametrize(("load", "active"), [("same", 4), ("uniform", 16)])
def test_active_experts_are_counted(load, active):
    batches = make_batches(Cell(GROUPED, load, 200), [], CPU)
    assert Reference(make_weights(GROUPED, CPU), batches).active_experts == active


def test_the_call_without_the_binding_does_the_same_work():
    library = Library(make_weights(GROUPED, CPU), moekern.Context("cpu", threads=1))
    batch = make_batches(Cell(GROUPED, "uniform", 3), [], CPU)[0]
    call, _ = library.layer(3)
    call(batch)
    want = batch.out.clone()
    bare = library.without_binding(call, batch)
    batch.out.zero_()
    assert bare() == 0
    assert torch.equal(batch.out, want)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_passes_its_check_and_fails_the_others(name):
    shape = Shape("", 64, 32, 4, 2, "f32", activation=name)
    weights, batches = make_weights(shape, CPU), make_batches(Cell(shape, "uniform", 3), [], CPU)
    call, _ = Library(weights, moekern.Context("cpu", threads=1)).layer(3)
    for batch in batches:
        batch.x.mul_(4)  # some products then pass the limits
        call(batch)
    for other in (replace(shape, activation=each) for each in ACTIVATIONS):
        if other.gated == shape.gated:
            for_other = replace(weights, shape=other)
            assert (Reference(for_other, batches).check()[1] is None) == (other == shape)


def test_the_reference_widens_only_the_sampled_rows_experts_one_at_a_time(monkeypatch):
    shape, widened = Shape("", 16, 16, 1024, 1, "fp8"), []
    weights = make_weights(shape, CPU)
    matrix, real = type(weights.down), type(weights.down).dequantize
    monkeypatch.setattr(matrix, "dequantize", lambda *a: widened.append(real(*a)) or widened[-1])
    reference = Reference(weights, make_batches(Cell(shape, "uniform", 16384), [], CPU))
    assert reference.active_experts == 1024
    assert 0 < len(widened) <= 2 * 128 and {each.ndim for each in widened} == {2}
