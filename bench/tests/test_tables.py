"""bench.linear, recipes, formats and lossless on the CPU, with their sizes cut down."""

from dataclasses import replace

import moekern
import pytest
import torch
from moekern.bench import timing
from moekern.bench.grid import SHAPE_FORMATS, Shape
from moekern.bench.results import Ceilings
from moekern.bench.runner import Peer, Peers

from bench import formats, linear, lossless, recipes
from bench.models import MODELS, ModelWeights


def small(model):
    routed = replace(model.routed, hidden=128, width=64, experts=32)
    widths = {name: 32 for name in ("shared_width", "vision_width") if getattr(model, name)}
    return replace(model, routed=routed, redundant=model.redundant // 2, **widths)


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setitem(timing.BURST_SECONDS, "cpu", 0)
    for name, gemm in linear.GEMMS.items():
        monkeypatch.setitem(linear.GEMMS, name, replace(gemm, columns=64))
    for name, model in MODELS.items():
        monkeypatch.setitem(MODELS, name, small(model))
    for name, shape in formats.MODELS.items():
        monkeypatch.setitem(formats.MODELS, name, replace(shape, hidden=192, width=160, experts=8))

    def run(module, options):
        """The status, the figures of each row, and the places that failed."""
        status = module.main(["--device", "cpu", *options.split()])
        _, *lines = capsys.readouterr().out.split("\n\n")[1].splitlines()
        rows = [line.split()[2:] for line in lines if not line.startswith("FAILED")]
        return status, rows, [line for line in lines if line.startswith("FAILED")]

    return run


@pytest.mark.parametrize("name", linear.GEMMS)
def test_linear_passes_its_checks(run, name):
    status, rows, failures = run(linear, f"--only {name} --tokens 1,5")
    assert (status, len(rows), failures) == (0, 2, [])
    assert all(float(us) > 0 for row in rows for us in row[:4])


@pytest.mark.parametrize("change", [{"position_scale": 0.09}, {"scaled_columns": 600}])
def test_a_wrong_gemm_fails_the_run_but_does_not_end_it(run, monkeypatch, change):
    right = moekern.linear
    monkeypatch.setattr(
        moekern, "linear", lambda x, w, **kw: right(x, w, **kw | (change if len(x) == 2 else {}))
    )
    status, (wrong, passed), failures = run(linear, "--only qkv --tokens 2,1")
    assert (status, wrong[:3], len(failures)) == (1, ["-", "-", "-"], 3)
    assert "is above" in failures[0]
    assert "-" not in [wrong[3], *passed[:4]]


def test_weights_and_inputs_outgrow_the_cache():
    assert linear.GEMMS["router"].calls(8, 50 << 20) == 151  # of 1,392,640 bytes each


@pytest.mark.parametrize("name", MODELS)
def test_recipe_passes_its_checks(run, name):
    status, rows, failures = run(recipes, f"--only {name} --tokens 5")
    assert (status, failures) == (0, [])
    assert all(float(us) > 0 for us in rows[0][::3])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("dsv3-tp8-shared", {"shared": None}),
        ("dsv3-tp8-replicas", {"replica_counts": torch.ones(32, dtype=torch.int32)}),
        ("qwen3-next-fp8", {"shared_gate": None}),
        ("maverick-tp8", {"weighting": "output"}),
        ("ernie-4.5-vl", {"type_ranges": [range(32), range(32)]}),
        ("gpt-oss-20b", {"top_k": 0}),
    ],
)
def test_a_wrong_recipe_fails_the_run_but_does_not_end_it(run, monkeypatch, name, change):
    right = moekern.Layer
    monkeypatch.setattr(
        moekern, "Layer", lambda *a, **kw: right(*a, **kw | (change if "shared" in kw else {}))
    )
    status, (row,), failures = run(recipes, f"--only {name} --tokens 5")
    assert (status, row[0], row[3], len(failures)) == (1, "-", "-", 2)
    assert float(row[6]) > 0


def test_a_recipes_floor_counts_the_shared_expert_and_the_router():
    weights = ModelWeights(small(MODELS["nemotron-3-nano"]), 16, torch.device("cpu"))
    routes = weights.routes(weights.make_batches(1))
    values = 2 * 128 * (6 * 64 + 32)  # up and down, of six experts and the shared one
    router, token_bytes = 32 * 128, 2 * 2 * 128
    assert [weights.least_work(routes, 1, fused) for fused in (False, True)] == [
        (2 * values + token_bytes + 4 * 32, {"bf16": 2 * values, "fp8": 0}),
        (2 * (values + router) + token_bytes, {"bf16": 2 * (values + router), "fp8": 0}),
    ]


@pytest.mark.parametrize("name", formats.MODELS)
def test_every_format_passes_its_check(run, monkeypatch, name):
    monkeypatch.setitem(formats.MODELS, name, replace(formats.MODELS[name], hidden=512, width=256))
    status, rows, failures = run(formats, f"--only {name} --tokens 2")
    assert (status, len(rows), failures) == (0, len(SHAPE_FORMATS) - 1, [])
    assert all(float(row[1]) > 0 and float(row[5]) > 0 for row in rows)


def test_a_format_whose_blocks_do_not_fit_is_left_out(run):
    status, (row, note), _ = run(formats, "--only qwen3-30b --formats q4_k_m q8_0 --tokens 1")
    assert (status, row[0]) == (0, "1")
    reason = "a row has 192 weights; gguf_q4_k needs a multiple of 256"
    assert " ".join(note) == f"q4_k_m is left out: {reason}."


def test_two_gguf_formats_have_targets_of_their_own():
    targets = [formats.target_us("q4_k_m", tokens, 20, 100) for tokens in (1, 2, 64, 4096)]
    assert targets == [34, None, 27, None] and formats.target_us("q4_0", 1, 20, 100) is None


@pytest.mark.parametrize(
    ("name", "change"), [("nvfp4", {"global_scales": None}), ("gptq", {"encoding": "gptq_v2"})]
)
def test_a_misread_format_fails_the_run_but_does_not_end_it(run, monkeypatch, name, change):
    right = moekern.pack
    monkeypatch.setattr(
        moekern, "pack", lambda **kw: right(**kw | (change if kw["encoding"] == name else {}))
    )
    status, rows, failures = run(formats, f"--only qwen3-30b --formats {name} mxfp4 --tokens 1")
    assert (status, [row[1] == "-" for row in rows], len(failures)) == (1, [True, False], 1)


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("f16", 16),
        ("mxfp4", 4 + 8 / 32),
        ("nvfp4", 4 + 8 / 16),
        ("int4", 4 + 16 / 32),
        ("int4-a8", 4 + 16 / 128),
        ("awq", 4 + (16 + 4) / 128),
        ("q4_k_m", (2 * 144 + 210) * 8 / (3 * 256)),
        ("q8_0", 8.5),
        ("int8", 8 + 16 / 128),
        ("mxfp8", 8 + 8 / 32),
        ("fp8", 8 + 32 / 128**2),
        ("fp8-channel", 8 + 32 * (2 * 768 + 2048) / (3 * 768 * 2048)),
    ],
)
def test_a_floor_counts_the_weights_as_stored(name, bits):
    shape = replace(formats.MODELS["qwen3-30b"], format=name)
    assert 8 * shape.expert_bytes == pytest.approx(bits * 3 * 768 * 2048, abs=0.01)


@pytest.fixture
def small_lossless(monkeypatch):
    monkeypatch.setitem(lossless.SHAPES, "olmoe", Shape("olmoe", 256, 128, 4, 2, "bf16"))


def test_lossless_weights_are_judged_against_plain_ones(run, monkeypatch, small_lossless):
    times = iter([10.0, 10.0, 23.0, 20.0, 25.0, 20.0, 9.0, 9.0])
    replays = timing.Replay.us
    monkeypatch.setattr(timing.Replay, "us", lambda self: replays(self) and next(times))
    status, rows, _ = run(lossless, "--only olmoe --tokens 1,8,64,2")
    assert status == 0 and all(0.76 < float(row[0]) < 0.78 for row in rows)
    verdicts = ["1.00 1.00 yes", "1.15 1.20 NO", "1.25 1.20 yes", "1.00 - -"]
    assert [" ".join(row[-3:]) for row in rows] == verdicts


def test_lossless_weights_with_other_bits_fail(run, monkeypatch, small_lossless):
    right = moekern.pack
    monkeypatch.setattr(moekern, "pack", lambda values, **kw: right(values * 1.01, **kw))
    status, _, failures = run(lossless, "--only olmoe --tokens 1")
    assert status == 1 and "other bits" in failures[0]


def test_formats_times_peers_and_names_those_not_run(run, monkeypatch):
    peer = Peer("", lambda library, _: library.layer(1)[0], ["mxfp4"])
    monkeypatch.setattr(formats, "load_peers", lambda *_: Peers({"p": peer}, {"q": "no file"}))
    times = iter([10.0, 15.0, 10.0])
    monkeypatch.setattr(timing.Replay, "us", lambda *_: next(times))
    status, (covered, other, last), _ = run(
        formats, "--only qwen3-30b --formats mxfp4 int4 --tokens 1"
    )
    assert (status, covered[-2:], other[8:]) == (0, ["15.00", "(1.50x)"], ["-"])
    assert " ".join(last) == "was not run: no file."


def test_four_bit_targets_are_judged(run, monkeypatch):
    floors = {1: 10, 2: 10, 8: 20, 64: 40, 512: 50, 600: 60}
    times = iter([30.0, 21.0, 99.0, 27.0, 51.0, 99.0, 46.0])  # bf16's comes first, unasked
    monkeypatch.setattr(formats, "_PREFILL_TOKENS", 600)
    monkeypatch.setattr(timing.Replay, "us", lambda *_: next(times))
    monkeypatch.setattr(formats.Options, "measure_ceilings", lambda _: Ceilings(1, {}))
    monkeypatch.setattr(formats.Shape, "least_work", lambda _, t, active: (floors[t] * 1e6, {}))
    _, rows, _ = run(formats, "--only qwen3-30b --formats mxfp4 --tokens 1,2,8,64,512,600")
    verdicts = ["- -", "22.00 yes", "- -", "26.00 NO", "52.00 yes", "- -", "45.00 NO"]
    assert [" ".join(row[-2:]) for row in rows] == verdicts
