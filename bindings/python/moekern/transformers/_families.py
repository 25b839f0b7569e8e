"""Each model family's MoE block as the arguments of a Layer.

Figures are read from the block, which has them from the model's config. Routed experts come as a
list of `Experts`, and a list of tensors stands for their concatenation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.activations import ACT2CLS

from .. import _recipes as recipes
from .._activation import Activation
from .._bank import Bank
from .._errors import Error, Status
from .._recipes import Arguments, Figures
from ._banks import Form, check_weights
from ._form import form_of, weights_of
from ._parts import Part
from ._refusals import unsupported

_Recipe = Callable[[Figures], Arguments]

# Where a router does not keep a figure under its key in the config.
_ROUTER_ATTRIBUTES = {"n_group": "num_group", "moe_norm_min": "norm_min"}


class Experts(NamedTuple):
    form: Form
    tensors: list[Tensor]


def read_block(block: Any, with_forward: bool) -> tuple[Arguments, Part]:
    kind = type(block)
    name = kind.__name__
    if name not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        found = f"{kind.__module__}.{name}" if name in _FAMILIES else name
        rule = f"it must be one of {', '.join(sorted(_FAMILIES))}, from transformers"
        raise Error(f"block is a {found}; {rule}", Status.UNSUPPORTED)
    whole = Part(block, name)
    arguments = _FAMILIES[name](whole)
    is_decoder_layer = name.endswith("DecoderLayer")
    if is_decoder_layer:
        whole.leave_the_rest()
    whole.check_all_read(with_forward and not is_decoder_layer)
    return arguments, whole


def _experts(part: Part, transposed: bool = False) -> Experts:
    """`transposed` is for a module that does not use transformers' experts interface."""
    if part.has("is_concatenated"):
        form = form_of(part.module)
        assert form is not None
        if part.has("act_fn"):
            part.function("act_fn")
        tensors = weights_of(part.module, form)
        for name in form.names:
            getattr(part, name)
        part.leave_the_rest()  # form_of has looked at it
    else:
        form, down = Form("gate_first", transposed, False, part.function("act_fn")), part.down_proj
        tensors = [part.gate_up_proj[: len(down)], down]  # LongCat's has rows for identity experts
    check_weights(form, tensors)
    return Experts(form, tensors)


def _mlp(mlp: Part, function: str, *first: Part, down: Part, limit: float | None = None) -> Bank:
    """One expert from Linear modules. `first` is gate and up, both fused, or up alone."""
    weights, biases = tuple(each.weight for each in first), tuple(each.bias for each in first)
    separate = len(first) == 2
    ungated = not separate and len(weights[0]) == down.weight.shape[1]
    return Bank(
        weights if separate else weights[0],
        down.weight,
        layout="ungated" if ungated else "gate_first",
        activation=Activation(mlp.function(function), limit=limit),
        gate_up_bias=biases if separate else biases[0],
        down_bias=down.bias,
    )


def _shared(mlp: Part | None, function: str = "act_fn", limit: float | None = None) -> Bank | None:
    if mlp is None:
        return None
    first = [getattr(mlp, name) for name in ("gate_proj", "up_proj") if mlp.has(name)]
    bank = _mlp(mlp, function, *first, down=mlp.down_proj, limit=limit)
    return None if bank.down.shape[1] == 0 and bank.down_bias is None else bank


def _routed(block: Part, router: Part, recipe: _Recipe = recipes.mixtral, **more: Any) -> Arguments:
    common = {"gate_up": [_experts(block.experts)], "router": router.weight, "top_k": router.top_k}
    return common | recipe(_figures_of(router)) | more


def _figures_of(router: Part) -> Figures:
    return lambda key: getattr(router, _ROUTER_ATTRIBUTES.get(key, key))


def _softmax(block: Part) -> Arguments:
    has_choice = block.gate.has("norm_topk_prob")
    return _routed(block, block.gate, recipes.qwen if has_choice else recipes.mixtral)


def _qwen_with_shared(block: Part) -> Arguments:
    shared, gate = _shared(block.shared_expert), block.shared_expert_gate.weight[0]
    return _softmax(block) | ({} if shared is None else {"shared": shared, "shared_gate": gate})


def _granite(block: Part) -> Arguments:
    return _routed(block, block.router)


def _granite_shared(layer: Part) -> Arguments:
    mlp = layer.shared_mlp
    shared = mlp and _mlp(mlp, "activation", mlp.input_linear, down=mlp.output_linear)
    return _granite(layer.block_sparse_moe) | {"shared": shared}


def _deepseek_v2(block: Part) -> Arguments:
    block.gate.leave("num_group", "topk_group")  # which greedy routing does not use
    return _routed(block, block.gate, recipes.deepseek_v2, shared=_shared(block.shared_experts))


def _deepseek_v3_routed(block: Part) -> Arguments:
    return _routed(block, block.gate, recipes.deepseek_v3, bias=block.gate.e_score_correction_bias)


def _deepseek_v3(block: Part) -> Arguments:
    return _deepseek_v3_routed(block) | {"shared": _shared(block.shared_experts)}


def _deepseek_v4(block: Part) -> Arguments:
    gate, shared = block.gate, block.shared_experts
    score = type(gate.callable("score_fn"))
    figures = {
        "scoring_func": next((key for key, kind in ACT2CLS.items() if kind is score), score),
        "routed_scaling_factor": gate.routed_scaling_factor,
    }
    return recipes.deepseek_v4(figures.__getitem__) | _routed(
        block,
        gate,
        bias=None if block.is_hash else gate.e_score_correction_bias,
        token_table=gate.tid2eid if block.is_hash else None,
        shared=_shared(shared, limit=shared.limit if shared.has("limit") else None),
    )


def _nemotron_h(block: Part) -> Arguments:
    projections = ("fc1_latent_proj", "fc2_latent_proj")
    if block.config.moe_latent_size is not None:
        # The shared expert does not see the latent space, so it cannot be in the same call.
        block.leave(*projections, "shared_experts")
        return _deepseek_v3_routed(block) | {"needs_router_input": True}
    for name in projections:
        if type(getattr(block, name).module) is not nn.Identity:
            raise unsupported(block.path, f"a {name}", "its config must set moe_latent_size")
    return _deepseek_v3(block)


def _llama4(block: Part) -> Arguments:
    return recipes.llama4(_figures_of(block.router)) | {
        "gate_up": [_experts(block.experts, transposed=True)],
        "router": block.router.weight,
        "top_k": block.router.top_k,
        "shared": _shared(block.shared_expert, "activation_fn"),
    }


def _gpt_oss(block: Part) -> Arguments:
    return _routed(block, block.router, router_bias=block.router.bias)


def _ernie_routed(block: Part) -> Arguments:
    bias = block.gate.moe_statics.e_score_correction_bias[0]
    return _routed(block, block.gate, recipes.ernie, bias=bias)


def _ernie(block: Part) -> Arguments:
    return _ernie_routed(block) | {"shared": _shared(block.shared_experts)}


def _ernie_vl(block: Part) -> Arguments:
    text, vision = _ernie_routed(block.text_moe), _ernie_routed(block.vision_moe)
    if vision["top_k"] != text["top_k"]:
        found = f"top_k {vision['top_k']} for vision"
        raise unsupported(block.path, found, f"it must be {text['top_k']}, as for text")
    return text | {
        "gate_up": text["gate_up"] + vision["gate_up"],
        "router": [text["router"], vision["router"]],
        "bias": [text["bias"], vision["bias"]],
        **recipes.ernie_modalities(block.num_experts),
        "shared": _shared(block.shared_experts),
    }


def _phi(block: Part) -> Arguments:
    return _routed(block, block.router, recipes.phi)


def _minimax_m2(block: Part) -> Arguments:
    return _routed(block, block.gate, recipes.minimax_m2, bias=block.e_score_correction_bias)


def _gemma4(layer: Part) -> Arguments:
    if not layer.enable_moe_block:
        raise unsupported(layer.path, "no experts", "its config must set enable_moe_block")
    layer.router.leave("norm", "scale", "scalar_root_size")  # they make the router_input
    return {
        "gate_up": [_experts(layer.experts)],
        "router": layer.router.proj.weight,
        "needs_router_input": True,
        "top_k": layer.router.config.top_k_experts,
        "expert_scales": layer.router.per_expert_scale,
    }


def _longcat(block: Part) -> Arguments:
    router, experts = block.router, block.experts
    router.leave("router_bias")  # transformers does not add it
    router.classifier.leave("bias")
    if experts.has("identity_expert") and type(experts.identity_expert.module) is not nn.Identity:
        raise unsupported(experts.path, "an identity_expert with weights", "it must have none")
    return recipes.longcat(_figures_of(router)) | {
        "gate_up": [_experts(experts)],
        "router": router.classifier.weight,
        "top_k": router.top_k,
        "bias": router.e_score_correction_bias,
        "identity_experts": (block if block.has("zero_expert_num") else experts).zero_expert_num,
    }


_FAMILIES: dict[str, Callable[[Part], Arguments]] = {
    "DeepseekV2Moe": _deepseek_v2,
    "DeepseekV3MoE": _deepseek_v3,  # and Kimi-K2
    "DeepseekV4SparseMoeBlock": _deepseek_v4,
    "Ernie4_5_MoeSparseMoeBlock": _ernie,
    "Ernie4_5_VLMoeMoeBlock": _ernie_vl,
    "Gemma4TextDecoderLayer": _gemma4,
    "Glm4MoeMoE": _deepseek_v3,
    "GptOssMLP": _gpt_oss,
    "GraniteMoeMoE": _granite,
    "GraniteMoeSharedDecoderLayer": _granite_shared,
    "Llama4TextMoe": _llama4,
    "LongcatFlashMoE": _longcat,
    "MiniMaxM2SparseMoeBlock": _minimax_m2,
    "MixtralSparseMoeBlock": _softmax,
    "NemotronHMoE": _nemotron_h,
    "OlmoeSparseMoeBlock": _softmax,
    "PhimoeSparseMoeBlock": _phi,
    "Qwen2MoeSparseMoeBlock": _qwen_with_shared,
    "Qwen3MoeSparseMoeBlock": _softmax,
    "Qwen3NextSparseMoeBlock": _qwen_with_shared,
    "Qwen3_5MoeSparseMoeBlock": _qwen_with_shared,
}
