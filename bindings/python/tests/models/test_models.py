"""Whole models with moekern in place of their experts, against transformers' own."""

import contextlib
import copy
import importlib

import moekern
import pytest
import record_granite
from moekern._check import oracle

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from small_models import small_model, small_tokens  # noqa: E402

# Both bf16 runs round everywhere else alike, and either can flip a close routing decision.
BF16_MARGIN = 1.25


@contextlib.contextmanager
def on_moekern(model):
    from moekern.transformers import install

    own = model.get_experts_implementation()
    assert install(model) == model.config.num_hidden_layers
    try:
        yield
    finally:
        model.set_experts_implementation(own)


def logits(model, tokens):
    return model(tokens.to(model.device)).logits.cpu().double().numpy()


def check_float32(model, tokens, prompt):
    def greedy():
        return model.generate(prompt, max_new_tokens=16, do_sample=False).tolist()

    exact, text = logits(model, tokens), greedy()
    with on_moekern(model):
        error = oracle.error(logits(model, tokens), exact)
        print(f"\nf32 logits: error {error:.2e}")
        assert 0 < error < oracle.F32_BOUND  # equal bits would mean that moekern never ran
        assert greedy() == text


def check_half(model, tokens, device="cpu", dtype=torch.bfloat16):
    """`model` is float32 with weights that `dtype` holds exactly."""
    exact = logits(model, tokens)
    model = copy.deepcopy(model).to(device)
    for parameter in model.parameters():  # buffers stay float32, as when loading in bf16
        parameter.data = parameter.data.to(dtype)
    model.set_experts_implementation("eager")
    theirs = oracle.error(logits(model, tokens), exact, axis=-1)
    with on_moekern(model):
        ours = oracle.error(logits(model, tokens), exact, axis=-1)
    for name, errors in (("moekern", ours), ("transformers", theirs)):
        print(f"\n{name}, {dtype} on {device}: a position's mean error is {errors.mean():.3%}")
    assert (ours != theirs).any()
    assert ours.mean() < BF16_MARGIN * theirs.mean()


@pytest.mark.model
def test_granite_in_float32(granite):
    model, tokenizer = granite
    prompt = tokenizer("The three largest cities of Europe are", return_tensors="pt").input_ids
    check_float32(model, record_granite.prose(tokenizer, 128), prompt)


@pytest.mark.model
def test_granite_in_bfloat16(granite):
    model, tokenizer = granite
    check_half(model, record_granite.prose(tokenizer, 128))


def test_small_model_in_float32():
    check_float32(small_model(), small_tokens(), small_tokens()[:1, :8])


def test_from_pretrained_takes_its_name(tmp_path):
    importlib.import_module("moekern.transformers")
    model = small_model()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="moekern"
    ).requires_grad_(False)
    error = oracle.error(logits(loaded, small_tokens()), logits(model, small_tokens()))
    assert 0 < error < oracle.F32_BOUND


def test_small_gpt_oss_in_float32_and_back():
    model = small_model("gpt_oss", head_dim=16)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.normal_()
    before = logits(model, small_tokens())
    check_float32(model, small_tokens(), small_tokens()[:1, :8])
    assert oracle.error(logits(model, small_tokens()), before) < oracle.F32_BOUND


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_small_model_in_16_bits(tensors, dtype):
    model = small_model()
    for parameter in model.parameters():
        parameter.copy_(parameter.to(dtype))
    check_half(model, small_tokens(), tensors.device, dtype)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: small_model("llama"), "LlamaForCausalLM has no MoE layer"),
        (lambda: small_model(hidden_act="mish"), "gate function that moekern lacks; moekern has"),
        (lambda: small_model(hidden_act="gelu_10"), "gate function that moekern lacks"),
        (lambda: small_model(hidden_act="relu6"), "gate function that moekern lacks"),
        (lambda: small_model(hidden_act="prelu"), "an activation that is not a plain function"),
        (lambda: small_model().double(), "has weights in torch.float64;"),
    ],
)
def test_models_that_cannot_run_are_refused_and_left_alone(build, message):
    model = build()
    own = model.get_experts_implementation()
    with pytest.raises(moekern.Error, match=message), on_moekern(model):
        pass
    assert model.get_experts_implementation() == own
