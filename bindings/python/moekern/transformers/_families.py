"""Each model family's MoE block as the arguments of a Layer.

Figures are read from the block, which has them from the model's config.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import _recipes as recipes
from .._bank import Bank
from .._errors import Error, Status
from .._layer import Layer
from .._recipes import Arguments, Figures
from ._banks import experts_bank, mlp_bank, unsupported

_Recipe = Callable[[Figures], Arguments]

# Where a router does not keep a figure under its key in the config.
_ROUTER_ATTRIBUTES = {"n_group": "num_group", "moe_norm_min": "norm_min"}


def layer_from_block(block: Any, **options: Any) -> Layer:
    """A Layer that computes `block`, router and shared expert included, on the block's weights.

    For Gemma-4 and Granite's shared variant, `block` is the decoder layer. `options` are further
    keywords of Layer, and replace the block's. docs/models.md says what each family's calls take.
    """
    name = type(block).__name__
    if name not in _FAMILIES:
        known = ", ".join(sorted(_FAMILIES))
        raise Error(f"block is a {name}; it must be one of {known}", Status.UNSUPPORTED)
    return Layer(**_FAMILIES[name](block) | options)


def _routed(block: Any, router: Any, recipe: _Recipe = recipes.mixtral, **more: Any) -> Arguments:
    bank = experts_bank(block.experts)
    common = {"gate_up": bank, "router": router.weight, "top_k": router.top_k}
    return common | recipe(_figures_of(router)) | more


def _figures_of(router: Any) -> Figures:
    return lambda key: getattr(router, _ROUTER_ATTRIBUTES.get(key, key))


def _shared(mlp: Any, function: str = "act_fn", limit: float | None = None) -> Bank | None:
    if mlp is None or (mlp.down_proj.in_features == 0 and mlp.down_proj.bias is None):
        return None
    first = [getattr(mlp, name) for name in ("gate_proj", "up_proj") if hasattr(mlp, name)]
    return mlp_bank(mlp, getattr(mlp, function), *first, down=mlp.down_proj, limit=limit)


def _softmax(block: Any) -> Arguments:
    has_choice = hasattr(block.gate, "norm_topk_prob")
    return _routed(block, block.gate, recipes.qwen if has_choice else recipes.mixtral)


def _qwen_with_shared(block: Any) -> Arguments:
    if (shared := _shared(block.shared_expert)) is None:
        return _softmax(block)
    return _softmax(block) | {"shared": shared, "shared_gate": block.shared_expert_gate.weight[0]}


def _granite(block: Any) -> Arguments:
    return _routed(block, block.router)


def _granite_shared(layer: Any) -> Arguments:
    mlp = layer.shared_mlp
    shared = mlp and mlp_bank(mlp, mlp.activation, mlp.input_linear, down=mlp.output_linear)
    return _granite(layer.block_sparse_moe) | {"shared": shared}


def _deepseek_v2(block: Any) -> Arguments:
    return _routed(block, block.gate, recipes.deepseek_v2, shared=_shared(block.shared_experts))


def _deepseek_v3(block: Any) -> Arguments:
    bias, shared = block.gate.e_score_correction_bias.float(), _shared(block.shared_experts)
    return _routed(block, block.gate, recipes.deepseek_v3, bias=bias, shared=shared)


def _deepseek_v4(block: Any) -> Arguments:
    gate = block.gate
    figures = {
        "scoring_func": block.experts.config.scoring_func,  # the router has only the function
        "routed_scaling_factor": gate.routed_scaling_factor,
    }
    return recipes.deepseek_v4(figures.__getitem__) | _routed(
        block,
        gate,
        bias=None if block.is_hash else gate.e_score_correction_bias.float(),
        token_table=gate.tid2eid if block.is_hash else None,
        shared=_shared(block.shared_experts, limit=getattr(block.shared_experts, "limit", None)),
    )


def _nemotron_h(block: Any) -> Arguments:
    # The shared expert does not see the latent space, so it cannot be in the same call.
    latent = block.config.moe_latent_size is not None
    return _deepseek_v3(block) | ({"shared": None} if latent else {})


def _llama4(block: Any) -> Arguments:
    return recipes.llama4(_figures_of(block.router)) | {
        "gate_up": experts_bank(block.experts, transposed=True),
        "router": block.router.weight,
        "top_k": block.top_k,
        "shared": _shared(block.shared_expert, "activation_fn"),
    }


def _gpt_oss(block: Any) -> Arguments:
    return _routed(block, block.router, router_bias=block.router.bias)


def _ernie_routed(block: Any) -> Arguments:
    bias = block.gate.moe_statics.e_score_correction_bias[0].float()
    return _routed(block, block.gate, recipes.ernie, bias=bias)


def _ernie(block: Any) -> Arguments:
    return _ernie_routed(block) | {"shared": _shared(block.shared_experts)}


def _ernie_vl(block: Any) -> Arguments:
    text, vision = _ernie_routed(block.text_moe), _ernie_routed(block.vision_moe)
    return text | {
        "gate_up": [text["gate_up"], vision["gate_up"]],
        "router": torch.cat([text["router"], vision["router"]]),
        "bias": torch.cat([text["bias"], vision["bias"]]),
        **recipes.ernie_modalities(block.num_experts),
        "shared": _shared(block.shared_experts),
    }


def _phi(block: Any) -> Arguments:
    return _routed(block, block.router, recipes.phi)


def _minimax_m2(block: Any) -> Arguments:
    bias = block.e_score_correction_bias.float()
    return _routed(block, block.gate, recipes.minimax_m2, bias=bias)


def _gemma4(layer: Any) -> Arguments:
    if not layer.enable_moe_block:
        raise unsupported(layer, "no experts", "its config must set enable_moe_block")
    return {
        "gate_up": experts_bank(layer.experts),
        "router": layer.router.proj.weight,
        "top_k": layer.config.top_k_experts,
        "expert_scales": layer.router.per_expert_scale.float(),
    }


def _longcat(block: Any) -> Arguments:
    return recipes.longcat(_figures_of(block.router)) | {
        "gate_up": experts_bank(block.experts),
        "router": block.router.classifier.weight,
        "top_k": block.router.top_k,
        "bias": block.router.e_score_correction_bias.float(),
        "identity_experts": block.experts.zero_expert_num,
    }


_FAMILIES: dict[str, Callable[[Any], Arguments]] = {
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
