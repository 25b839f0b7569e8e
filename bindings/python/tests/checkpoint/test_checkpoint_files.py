"""Which files and bytes `load_layer` reads, and what it makes of untidy or broken ones."""

import importlib
import json
import re
import shutil
import sys
from pathlib import Path

import moekern
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import huggingface_hub  # noqa: E402
from checkpoints import BLOCK, HIDDEN, LAYER, WIDTH, one_thread, plain, tokens, write  # noqa: E402, F401
from moekern.checkpoint import _files, load_layer  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from test_loading import PACKAGE, run_python  # noqa: E402

CONFIG, TENSORS = plain(layers=range(3))
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
ADAPTER = "adapter_model.safetensors"
UP = f"{BLOCK}experts.2.up_proj.weight"
NAME, COMMIT = "someone/model", "0123456789" * 4


def by_expert(name):
    layer, expert = re.match(r"model\.layers\.(\d)\.mlp\.(?:experts\.(\d))?", name).groups()
    return f"{layer}-{expert or 'rest'}.safetensors"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load_layer(write(tmp_path_factory.mktemp("clean"), CONFIG, TENSORS), LAYER)(tokens())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub cache with a snapshot of links, as downloads leave it. Lists the files it gives."""
    repository = tmp_path / f"models--{NAME.replace('/', '--')}"
    snapshot = repository / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    for blob in write(repository / "blobs", CONFIG, TENSORS, by_expert).iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    asked, download = [], huggingface_hub.hf_hub_download

    def offline(name, file, **options):
        path = download(name, file, **options, cache_dir=tmp_path, local_files_only=True)
        asked.append(file)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    return asked


def test_hub_gives_only_the_files_of_the_layer_or_shard(hub, clean):
    assert torch.equal(load_layer(NAME, LAYER)(tokens()), clean)
    common = ["1-rest.safetensors", "config.json", INDEX]
    assert sorted(hub) == [f"1-{e}.safetensors" for e in range(4)] + common
    hub.clear()
    load_layer(NAME, LAYER, revision=COMMIT, expert_parallel=(1, 2))
    assert sorted(hub) == ["1-2.safetensors", "1-3.safetensors", *common]


def test_hub_with_both_forms_is_refused(hub, tmp_path):
    write(next(tmp_path.glob("*/snapshots/*")), CONFIG, TENSORS)
    with pytest.raises(moekern.Error, match="remove whichever is out of date"):
        load_layer(NAME, LAYER)


def test_hub_snapshot_as_a_folder(hub, tmp_path, clean):
    snapshot = next(tmp_path.glob("*/snapshots/*"))
    assert torch.equal(load_layer(str(snapshot), LAYER)(tokens()), clean)
    assert not hub


@pytest.mark.parametrize(
    ("source", "revision"), [("someone/other", None), ("./no/such/folder", None), (NAME, "other")]
)
def test_hub_lacks_it(hub, source, revision):
    with pytest.raises(moekern.Error, match=f"{source} is no folder, and the hub gave no config"):
        load_layer(source, LAYER, revision=revision)


def resident_bytes(path):
    """How much of the file this process has touched through its mappings of it."""
    mappings = Path("/proc/self/smaps").read_text()
    sizes = re.findall(rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+) kB", mappings)
    return 1024 * sum(map(int, sizes))


def test_only_the_bytes_of_the_layer_or_shard_are_read(tmp_path, monkeypatch):
    experts, width, hidden = 16, 512, 512
    config, _ = plain(width, hidden, experts, layers=())
    config["model_type"] = "qwen3_moe"
    shapes = {
        "gate.weight": (experts, hidden),
        "experts.gate_up_proj": (experts, 2 * width, hidden),
        "experts.down_proj": (experts, hidden, width),
    }
    ones = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    layers = {f"model.layers.{n}.mlp.{name}": t for n in range(3) for name, t in ones.items()}
    path = write(tmp_path, config, layers) / SINGLE
    opened, safe_open = [], _files.safe_open  # kept open, so that the mappings can be inspected
    monkeypatch.setattr(_files, "safe_open", lambda *a: opened.append(safe_open(*a)) or opened[-1])
    slack = 8 << 20  # the system maps up to 2 MiB around each end of the two tensors
    for ranks in (1, 4):
        load_layer(tmp_path, LAYER, expert_parallel=(ranks // 2, ranks))
        needed = 3 * experts * width * hidden * 2 // ranks
        print(f"\n{resident_bytes(path)} bytes read for {needed}, of {path.stat().st_size}")
        assert needed <= resident_bytes(path) <= needed + slack
        opened.clear()


def test_layer_outlives_its_files(tmp_path, clean):
    layer = load_layer(write(tmp_path, CONFIG, TENSORS), LAYER)
    assert not resident_bytes(tmp_path / SINGLE)
    (tmp_path / SINGLE).write_bytes(b"")
    assert torch.equal(layer(tokens()), clean)


def test_the_binding_imports_neither_library():
    code = "import sys, moekern; print({'safetensors', 'huggingface_hub'} & set(sys.modules))"
    assert run_python(code, PACKAGE.parent).stdout == "set()\n"


def test_transformers_is_not_needed(tmp_path, monkeypatch, clean):
    for name in [*sys.modules]:
        if name.partition(".")[0] == "transformers":
            monkeypatch.setitem(sys.modules, name, None)  # importing it now fails
        elif name.startswith(("moekern.checkpoint", "moekern.transformers")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(moekern, "checkpoint")
    load = importlib.import_module("moekern.checkpoint").load_layer
    assert torch.equal(load(write(tmp_path, CONFIG, TENSORS), LAYER)(tokens()), clean)


def renamed(prefix):
    return {name.replace("model.", prefix, 1): tensor for name, tensor in TENSORS.items()}


def encoded(encoding):
    def save(folder):
        for path in write(folder, CONFIG, TENSORS, by_expert).glob("*.json"):
            text = json.dumps(json.loads(path.read_text()), indent=2)
            path.write_text(text, encoding, newline="\r\n")

    return save


def with_extra_files(folder):
    write(folder, CONFIG, TENSORS, by_expert)
    shutil.copy(folder / "1-0.safetensors", folder / "consolidated.safetensors")
    (folder / "._1-0.safetensors").write_text("from macOS")


def with_stale_index(folder):
    for path in write(folder, CONFIG, TENSORS, by_expert).glob("*.safetensors"):
        path.unlink()
    write(folder, CONFIG, TENSORS)


def with_only_this_layers_files(folder):
    for path in write(folder, CONFIG, TENSORS, by_expert).glob("[02]-*"):
        path.unlink()


def with_adapter(module):
    def save(folder):
        name = f"base_model.model.model.layers.{module}.lora_A.weight"
        save_file({name: torch.ones(1)}, write(folder, CONFIG, TENSORS) / ADAPTER)
        (folder / "adapter_config.json").write_text("{}")

    return save


NESTED = {"model_type": "some_wrapper", "hidden_size": 7, "text_config": CONFIG}
UNTIDY = {
    "BOM": encoded("utf-8-sig"),
    "UTF-16": encoded("utf-16"),
    "extra files": with_extra_files,
    "stale index": with_stale_index,
    "partial download": with_only_this_layers_files,
    "index of one file": lambda folder: write(folder, CONFIG, TENSORS, lambda _: SINGLE),
    "attention's adapter": with_adapter("1.self_attn.q_proj"),
    "another layer's adapter": with_adapter("11.mlp.gate"),
    "numbers with points": lambda folder: write(folder, CONFIG | {"num_experts": 4.0}, TENSORS),
    "nested": lambda folder: write(folder, NESTED, renamed("language_model.model.")),
    "no prefix": lambda folder: write(folder, CONFIG, renamed("")),
    "other towers": lambda folder: write(
        folder, CONFIG, TENSORS | renamed("mtp.") | renamed("vision_model.model.")
    ),
    "nulls": lambda folder: write(
        folder,
        CONFIG | dict.fromkeys(["text_config", "quantization_config", "norm_topk_prob"]),
        TENSORS,
    ),
}


@pytest.mark.parametrize("case", UNTIDY)
def test_untidy_files_give_the_same_layer(case, tmp_path, clean):
    UNTIDY[case](tmp_path)
    assert torch.equal(load_layer(tmp_path, LAYER)(tokens()), clean)


def config_with(**changes):
    return lambda folder: write(folder, CONFIG | changes, TENSORS)


def tensors_with(changes):
    changed = {name: value for name, value in (TENSORS | changes).items() if value is not None}
    return lambda folder: write(folder, CONFIG, changed)


def file_as(name, content):
    def save(folder):
        path = write(folder, CONFIG, TENSORS, by_expert) / name
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content(path.read_bytes()))

    return save


def with_both_forms(folder):
    write(write(folder, CONFIG, TENSORS, by_expert), CONFIG, TENSORS)


def as_link(name):
    def save(folder):
        (write(folder, CONFIG, TENSORS, by_expert) / name).unlink(missing_ok=True)
        (folder / name).symlink_to("../../blobs/0123")

    return save


def moved(name, to):
    def save(folder):
        with_adapter("1.mlp.gate")(folder)
        (folder / name).rename(folder / to)
        (folder / ADAPTER).unlink(missing_ok=True)

    return save


def experts_named(name):
    router = {f"{BLOCK}gate.weight": TENSORS[f"{BLOCK}gate.weight"]}
    config = CONFIG | {"quantization": {"bits": 4}}
    return lambda folder: write(folder, config, router | {BLOCK + name: torch.ones(1)})


def with_a_tensor_that_the_index_omits(folder):
    write(folder, CONFIG, TENSORS | {f"{UP}_scale": torch.ones(1)}, by_expert)
    (folder / INDEX).write_text(json.dumps({"weight_map": {n: by_expert(n) for n in TENSORS}}))


def with_dtype(part, dtype):
    return tensors_with({name: t.to(dtype) for name, t in TENSORS.items() if part in name})


def pointer(_):
    return b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4096\n"


BROKEN = {
    "shared_expert.gate_proj.weight is float16, but .* is bfloat16; pass dtype=": with_dtype(
        "shared_expert.", torch.float16
    ),
    "mlp.gate.weight is float16, but": with_dtype("mlp.gate.", torch.float16),
    "shared_expert_gate.weight is float32, but": with_dtype("expert_gate", torch.float32),
    "gate.weight has dtype float64": with_dtype("", torch.float64),
    "1-2.safetensors is a Git LFS pointer": file_as("1-2.safetensors", pointer),
    f"{INDEX} is a Git LFS pointer": file_as(INDEX, pointer),
    "1-2.safetensors cannot .* it has 0 bytes": file_as("1-2.safetensors", lambda _: b""),
    "starts with b'<!DOCTYPE html>'": file_as("1-2.safetensors", lambda _: b"<!DOCTYPE html>"),
    "1-2.safetensors is a dangling link to ../../blobs/0123": as_link("1-2.safetensors"),
    "config.json is a dangling link": as_link("config.json"),
    f"{INDEX} is a dangling link": as_link(INDEX),
    "quantize_config.json is a dangling link": as_link("quantize_config.json"),
    "only weights such as pytorch_model.bin": moved(SINGLE, "pytorch_model.bin"),
    "no file config.json, only weights such as a.gguf": moved("config.json", "a.gguf"),
    "switch_mlp.up_proj.weight .* as MLX": experts_named("switch_mlp.up_proj.weight"),
    "experts.gate_proj.weight .* as MLX": experts_named("experts.gate_proj.weight"),
    "mlp.gate.weight, but no experts named like": experts_named("stacked.weight"),
    f"{ADAPTER} has .*lora_A.weight, which changes this layer": with_adapter("1.mlp.experts"),
    f"adapter_config.json without {ADAPTER}": moved(ADAPTER, "adapter_model.bin"),
    f"{UP}_scale, which {INDEX} does not list": with_a_tensor_that_the_index_omits,
    "has no file config.json": file_as("config.json", None),
    "has no file 1-2.safetensors": file_as("1-2.safetensors", None),
    f"no {INDEX}, and .* no file {SINGLE}": file_as(INDEX, None),
    "config.json cannot be read as JSON": file_as("config.json", lambda data: data[:-1]),
    "config.json holds a value of type list": file_as("config.json", lambda _: b"[]"),
    "norm_topk_prob True; .* must be False": config_with(
        model_type="deepseek_v2", norm_topk_prob=True
    ),
    "scoring_func 'softmax'; .* must be 'sigmoid'": config_with(
        model_type="deepseek_v3", scoring_func="softmax", n_group=1, topk_group=1
    ),
    "has no weight_map": file_as(INDEX, lambda _: b"{}"),
    "1-2.safetensors cannot be read": file_as("1-2.safetensors", lambda data: data[:-1]),
    "cannot be read from 1-3.safe": file_as(INDEX, lambda data: data.replace(b"1-2", b"1-3")),
    "remove whichever is out of date": with_both_forms,
    "model_type 'llama'; it must be one of afmoe, ": config_with(model_type="llama"),
    "model_type None": config_with(model_type=None),
    "hidden_act 'mish'": config_with(hidden_act="mish"),
    "norm_topk_prob 'false'; it must be true or false": config_with(norm_topk_prob="false"),
    "num_experts 4 and num_local_experts 8; they must agree": config_with(num_local_experts=8),
    "num_experts is 1000000; it must be from 1 to 4096": config_with(num_experts=10**6),
    "layer is 1; it must be from 0 to 0": config_with(num_hidden_layers=1),
    r"gate.weight has shape \[4, 128\]; .* \[3, 128\]": config_with(num_experts=3),
    "a tensor .*shared_expert.down_proj.weight;": config_with(model_type="qwen3_moe"),
    "a tensor .*shared_expert.down_proj": config_with(shared_expert_intermediate_size=0),
    f"no tensor {UP}": tensors_with({UP: None}),
    f"no tensor {BLOCK}gate.weight": tensors_with({f"{BLOCK}gate.weight": None}),
    rf"{UP} has shape \[128, 32\]; .* \[32, 128\]": tensors_with({UP: TENSORS[UP].T}),
    "a tensor .*up_proj.bias": tensors_with({UP.replace("weight", "bias"): torch.ones(WIDTH)}),
    "a tensor .*experts.4.up_proj": tensors_with({UP.replace(".2.", ".4."): TENSORS[UP]}),
    "gate.qweight .* no config says": tensors_with(
        {f"{BLOCK}gate.weight": None, f"{BLOCK}gate.qweight": torch.ones(HIDDEN // 8, 4).int()}
    ),
    r"both layers.1.\* and model.layers.1.\*": tensors_with(renamed("")),
    "no tensor named like model.layers.1": lambda folder: write(folder, CONFIG, renamed("h.")),
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_checkpoint_is_refused(message, tmp_path):
    BROKEN[message](tmp_path)
    with pytest.raises(moekern.Error, match=message):
        load_layer(tmp_path, LAYER)


BAD_ARGUMENTS = {
    "layer is 3; it must be from 0 to 2": {"layer": 3},
    "layer is -1": {"layer": -1},
    "source is None": {"source": None},
    "source is 'no/folder'": {"source": Path("no/folder")},
    "revision is 'main'": {"revision": "main"},
    "device is 'tpu'": {"device": "tpu"},
    "device is 'cuda:99'": {"device": "cuda:99"},
    "expert_parallel is 2; it must be a pair": {"expert_parallel": 2},
    "rank of tensor_parallel is 2; it must be from 0 to 1": {"tensor_parallel": (2, 2)},
    "5 ranks; there are only 4 experts": {"expert_parallel": (0, 5)},
    "4 ranks; each must get at least 16 channels .* width of 32": {"tensor_parallel": (0, 4)},
    "dtype is 'f16'; it must be torch.bfloat16 or": {"dtype": "f16"},
    "quantization is 'int8'": {"quantization": "int8"},
    "expert_map is given": {"expert_parallel": (0, 2), "expert_map": torch.zeros(4).int()},
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_argument_is_refused(message, tmp_path):
    arguments = {"source": write(tmp_path, CONFIG, TENSORS), "layer": LAYER}
    with pytest.raises(moekern.Error, match=message):
        load_layer(**arguments | BAD_ARGUMENTS[message])


def test_options_are_passed_on(tmp_path):
    load, context = torch.zeros(4, dtype=torch.int64), moekern.Context(threads=1)
    layer = load_layer(write(tmp_path, CONFIG, TENSORS), LAYER, context=context, top_k=3, load=load)
    layer(tokens())
    assert layer.context is context and load.sum() == 3 * len(tokens())
