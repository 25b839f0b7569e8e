"""`moekern bench --model`, on small checkpoints."""

import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("gguf")

import checkpoints  # noqa: E402
import record_granite  # noqa: E402
from checkpoints import BLOCK, HIDDEN, LAYER, WIDTH, one_thread  # noqa: E402, F401
from moekern.bench import rotation  # noqa: E402
from moekern.bench.model import block, own_block  # noqa: E402
from moekern.bench.results import Ceilings, Results  # noqa: E402
from moekern.checkpoint._target import Target  # noqa: E402
from test_checkpoint_gguf import Model, with_gate  # noqa: E402

CEILINGS = Ceilings(0.01, {"bf16": 0.1, "f32": 0.05})
EXPERT_BYTES = 3 * HIDDEN * WIDTH * 2


@pytest.fixture
def bench(command, monkeypatch, tmp_path):
    """Gives the status, what was printed, and the cells."""
    monkeypatch.setattr(rotation, "working_set_bytes", lambda: 1 << 18)
    monkeypatch.setattr(rotation, "measure_ceilings", lambda _: CEILINGS)
    monkeypatch.setattr(rotation, "wait_until_idle", lambda: None)
    monkeypatch.setattr("moekern.bench.model.command._CPU_SECONDS", 0)

    def run(model, options="--device cpu --tokens 1,5"):
        saved = tmp_path / "run.json"
        status, out, err = command(f"bench --model {model} --threads 1 --json {saved} {options}")
        cells = Results.load(saved).cells if saved.exists() else []
        return status, " ".join((out + err).split()), cells

    return run


@pytest.fixture
def qwen(tmp_path):
    """It has a gated shared expert, and only one layer's tensors."""
    return checkpoints.write(tmp_path / "qwen", *checkpoints.plain())


def test_a_block_is_timed_beside_its_floor_and_the_peers(bench, qwen, tmp_path):
    status, said, cells = bench(qwen, f"--device cpu --tokens 1,5 --markdown {tmp_path}/run.md")
    assert status == 0 and f"layer {LAYER} (qwen2_moe)" in said and "a shared expert of" in said
    assert "Qwen2MoeSparseMoeBlock of transformers" in said and "passed their checks" in said
    assert [cell.tokens for cell in cells] == [1, 5] and "qwen" in (tmp_path / "run.md").read_text()
    for cell in cells:
        assert set(cell.peers_us) == {"transformers", "torch, experts only"}
        assert cell.us and 0 < cell.error < 0.005 and not cell.peer_failures
    # Two routed experts, the shared one, the router, and a token in and out.
    assert cells[0].least_bytes == 3 * EXPERT_BYTES + 4 * HIDDEN * 2 + 2 * HIDDEN * 2
    assert cells[0].floor_us == CEILINGS.floor_us(cells[0].least_bytes, {"bf16": cells[0].flops})


@pytest.mark.cuda
def test_on_a_gpu(bench, qwen):
    status, said, cells = bench(qwen, "--device cuda --tokens 1,600")
    assert status == 0 and [cell.shape for cell in cells] == ["qwen", "qwen, no graph"] * 2, said
    assert all(cell.floor_us and "transformers" in cell.peers_us for cell in cells[::2]), said


@pytest.mark.cuda
def test_gguf_runs_on_a_gpu_with_16_bit_activations_alone(bench, tmp_path):
    status, said, cells = bench(Model().bank().write(tmp_path), "--tokens 1,40")
    assert status == 0 and "in q8_0" in said and " SMs." in said, said
    assert [(cell.shape, cell.tokens) for cell in cells] == [("model.gguf", 1), ("model.gguf", 40)]


def test_a_format_that_the_device_lacks_is_refused(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("moekern.checkpoint._target._place", lambda *_: "cuda:0")
    status, said, _ = bench(Model().bank(kinds=("F32", "F32")).write(tmp_path))
    assert status == 2 and "which runs only on the CPU; pass --dtype bfloat16 or float16" in said


def test_gguf_runs_in_its_own_types_on_copies_of_the_file(bench, tmp_path, monkeypatch):
    places, values = [], Target._values

    def spy(*arguments):
        places.append((found := values(*arguments)).data_ptr())
        return found

    monkeypatch.setattr(Target, "_values", spy)
    status, said, cells = bench(with_gate("qwen2moe").write(tmp_path))
    assert status == 0 and "in q8_0" in said and "a GGUF file has none" in said
    assert [cell.shape for cell in cells[:2]] == ["model.gguf", "model.gguf, int8 activations"]
    assert cells[0].error < 0.005 < cells[1].error and len(set(places)) == len(places)
    assert list(cells[0].peers_us) == ["torch, experts only"] and "weights, in bf16." in said


@pytest.mark.parametrize("static", [False, True])
def test_fp8_weights_are_checked_by_their_own_bound(bench, tmp_path, static):
    config, tensors = checkpoints.plain()
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name] = (tensors[name] * 256).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.tensor(1 / 256)
        if static:  # so small that random tokens saturate
            tensors[name.replace("weight", "input_scale")] = torch.tensor(1 / 400)
    scheme = {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
    folder = checkpoints.write(tmp_path / "fp8", config | {"quantization_config": scheme}, tensors)
    status, said, cells = bench(folder)
    assert status == 0 and "in fp8" in said, said
    assert static or (cells[1].error > 0.01 and "transformers" in cells[1].peers_us)


def test_a_wrong_result_fails_the_run_and_has_no_time(bench, qwen, monkeypatch):
    make = block.make_layer
    without_gate = {"shared_gate": None}
    monkeypatch.setattr(block, "make_layer", lambda *given: make(*given[:-1], without_gate))
    status, said, cells = bench(qwen)
    assert status == 1 and "FAILED: the error" in said and "2 of moekern's 2 results" in said
    assert [cell.us for cell in cells] == [None, None]


def test_a_peer_that_computes_something_else_is_not_timed(bench, qwen, monkeypatch):
    read = own_block.read_routing
    monkeypatch.setattr(own_block, "read_routing", lambda *a: {"router": -read(*a)["router"]})
    monkeypatch.setattr("moekern.bench.torch_cpu.functional.silu", torch.relu)
    status, said, cells = bench(qwen)
    assert status == 0 and "Peer transformers was not run: it differs from the reference" in said
    assert "Peer skipped: torch, experts only: linear: the error" in said and not cells[0].peers_us


def test_missing_packages_are_named(bench, qwen, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, said, _ = bench(qwen)
    assert status == 0 and "Peer transformers was not run: it is not installed" in said
    monkeypatch.setitem(sys.modules, "moekern.bench.model.command", None)
    status, said, _ = bench(qwen)
    assert status == 2 and "install moekern[bench,checkpoint]" in said


def test_a_block_too_large_for_memory_is_refused(bench, qwen, monkeypatch):
    monkeypatch.setattr("moekern.bench.runner.free_bytes", lambda _: EXPERT_BYTES)
    status, said, _ = bench(qwen)
    assert status == 2 and "this block needs" in said


def test_dense_models_and_layers_are_refused(bench, tmp_path):
    config, tensors = checkpoints.plain()
    dense = {f"model.layers.{n}.mlp.up_proj.weight": torch.zeros(2, 2) for n in range(3)}
    models = [
        checkpoints.write(tmp_path / "llama", {"model_type": "llama"}, dense),
        checkpoints.write(tmp_path / "qwen", config, dense),
        Model("llama").write(tmp_path),
    ]
    for model in models:
        status, said, _ = bench(model)
        assert status == 2 and "is a dense model" in said
    del dense[f"{BLOCK}up_proj.weight"]
    status, said, _ = bench(
        checkpoints.write(tmp_path / "mixed", config, dense | tensors), "--layer 2"
    )
    assert status == 2 and "it is dense, not an MoE layer" in said


def test_only_the_files_of_the_layer_are_opened(bench, tmp_path):
    config, tensors = checkpoints.plain(layers=(0, 1, 2))
    folder = checkpoints.write(tmp_path / "all", config, tensors, lambda n: f"{n[13]}.safetensors")
    for layer in (0, 1):
        Path(folder, f"{layer}.safetensors").unlink()
    status, said, _ = bench(folder, "--device cpu --tokens 1")
    assert status == 0 and "layer 2 " in said


def test_the_cpu_has_ceilings():
    found = rotation.measure_ceilings(1 << 16, side=64)
    assert found.read_tb_per_s > 0 and found.tflops["bf16"] >= found.tflops["f32"] > 0


@pytest.mark.model
def test_granite_by_its_hub_name(bench, granite, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, said, (cell,) = bench(record_granite.MODEL, "--device cpu --tokens 1")
    assert status == 0 and "32 experts of width 512 in bf16" in said
    assert cell.active_experts == 8 and "transformers" in cell.peers_us
