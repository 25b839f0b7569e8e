"""transformers' experts modules, small and on their own, and how to compare them with eager."""

import contextlib
import importlib
import inspect
from types import SimpleNamespace

import moekern.transformers  # noqa: F401
import torch
from moekern._check import oracle

EXPERTS, HIDDEN, WIDTH, TOP_K = 12, 32, 48, 2

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_WIDTHS = ("intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size")
_SETTINGS = {
    **dict.fromkeys(_COUNTS, EXPERTS),
    **dict.fromkeys(_WIDTHS, WIDTH),
    **dict.fromkeys(("hidden_size", "moe_hidden_size"), HIDDEN),
    "hidden_act": "silu",
    "hidden_activation": "gelu_pytorch_tanh",
    "mlp_hidden_act": "relu2",
    "swiglu_limit": 2.0,
    "swiglu_alpha": 1.5,
    "moe_latent_size": None,
    "_experts_implementation": "moekern",
}
_CLASSES = {"mixtral": "MixtralExperts", "gpt_oss": "GptOssExperts"}


def class_of(package, name=None):
    modeling = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    return getattr(modeling, name or _CLASSES[package])


def make(kind="mixtral", **settings):
    """With products of about 4, which the clamps cut. bf16 holds its weights exactly."""
    kind = class_of(kind) if isinstance(kind, str) else kind
    layer = [0] if "layer_idx" in inspect.signature(kind.__init__).parameters else []
    module = kind(SimpleNamespace(**_SETTINGS | settings), *layer).eval().requires_grad_(False)
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.copy_((0.7 * torch.randn(parameter.shape)).bfloat16())
    return module


def batch(tokens=9, device="cpu", dtype=torch.float32, seed=1):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, HIDDEN, generator=generator).bfloat16()
    weights, ids = torch.rand(tokens, EXPERTS, generator=generator).topk(TOP_K)
    return x.to(device, dtype), ids.to(device), weights.to(device)


@contextlib.contextmanager
def eagerly(module):
    module.config._experts_implementation = "eager"
    try:
        yield
    finally:
        module.config._experts_implementation = "moekern"


def error(found, exact):
    return oracle.error(*(each.detach().cpu().double().numpy() for each in (found, exact)))


def check(module, run=None, inputs=None):
    """That `run`, by default the module, gives in float32 what it gives with eager experts."""
    inputs = inputs or batch()
    found = (run or module)(*inputs)
    with eagerly(module):
        exact = module(*inputs)
    assert 0 < error(found, exact) < oracle.F32_BOUND  # equal bits: moekern never ran
    return found
