"""Each model family's MoE block as the arguments of a Layer.

Figures are read from the block, which has them from the model's config.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._bank import Bank
from .._errors import Error, Status
from .._layer import Layer
from ._banks import experts_bank, mlp_bank, unsupported

_Arguments = dict[str, Any]

_ERNIE_FLOOR = 1e-12  # that of renormalize="floored"
_V4_SCORES = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}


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


def _routed(block: Any, router: Any, **more: Any) -> _Arguments:
    bank = experts_bank(block.experts)
    return {"gate_up": bank, "router": router.weight, "top_k": router.top_k, **more}


def _shared(mlp: Any, function: str = "act_fn", limit: float | None = None) -> Bank | None:
    if mlp is None or (mlp.down_proj.in_features == 0 and mlp.down_proj.bias is None):
        return None
    first = [getattr(mlp, name) for name in ("gate_proj", "up_proj") if hasattr(mlp, name)]
    return mlp_bank(mlp, getattr(mlp, function), *first, down=mlp.down_proj, limit=limit)


def _softmax(block: Any) -> _Arguments:
    return _routed(block, block.gate, renormalize=getattr(block.gate, "norm_topk_prob", True))


def _qwen_with_shared(block: Any) -> _Arguments:
    if (shared := _shared(block.shared_expert)) is None:
        return _softmax(block)
    return _softmax(block) | {"shared": shared, "shared_gate": block.shared_expert_gate.weight[0]}


def _granite(block: Any) -> _Arguments:
    return _routed(block, block.router)


def _granite_shared(layer: Any) -> _Arguments:
    mlp = layer.shared_mlp
    shared = mlp and mlp_bank(mlp, mlp.activation, mlp.input_linear, down=mlp.output_linear)
    return _granite(layer.block_sparse_moe) | {"shared": shared}


def _deepseek_v2(block: Any) -> _Arguments:
    gate = block.gate
    grouped = gate.topk_method == "group_limited_greedy"
    return _routed(
        block,
        gate,
        groups=gate.num_group if grouped else 1,
        top_groups=gate.topk_group if grouped else 1,
        group_rank="max",
        renormalize=False,
        scale=gate.routed_scaling_factor,
        shared=_shared(block.shared_experts),
    )


def _deepseek_v3(block: Any) -> _Arguments:
    gate = block.gate
    return _routed(
        block,
        gate,
        score="sigmoid",
        bias=gate.e_score_correction_bias.float(),
        groups=gate.num_group,
        top_groups=gate.topk_group,
        renormalize=bool(gate.norm_topk_prob),
        scale=gate.routed_scaling_factor,
        shared=_shared(block.shared_experts),
    )


def _deepseek_v4(block: Any) -> _Arguments:
    gate, score = block.gate, block.experts.config.scoring_func
    if score not in _V4_SCORES:
        raise unsupported(block, f"scoring_func {score!r}", f"it must be {' or '.join(_V4_SCORES)}")
    return _routed(
        block,
        gate,
        score=_V4_SCORES[score],
        bias=None if block.is_hash else gate.e_score_correction_bias.float(),
        token_table=gate.tid2eid if block.is_hash else None,
        scale=gate.routed_scaling_factor,
        shared=_shared(block.shared_experts, limit=getattr(block.shared_experts, "limit", None)),
    )


def _nemotron_h(block: Any) -> _Arguments:
    # The shared expert does not see the latent space, so it cannot be in the same call.
    latent = block.config.moe_latent_size is not None
    return _deepseek_v3(block) | ({"shared": None} if latent else {})


def _llama4(block: Any) -> _Arguments:
    return {
        "gate_up": experts_bank(block.experts, transposed=True),
        "router": block.router.weight,
        "top_k": block.top_k,
        "score": "sigmoid",
        "renormalize": False,
        "weighting": "input",
        "shared": _shared(block.shared_expert, "activation_fn"),
    }


def _gpt_oss(block: Any) -> _Arguments:
    return _routed(block, block.router, router_bias=block.router.bias)


def _ernie_routed(block: Any) -> _Arguments:
    gate = block.gate
    if gate.norm_min != _ERNIE_FLOOR:
        raise unsupported(block, f"moe_norm_min {gate.norm_min}", f"it must be {_ERNIE_FLOOR}")
    bias = gate.moe_statics.e_score_correction_bias[0].float()
    return _routed(block, gate, bias=bias, renormalize="floored")


def _ernie(block: Any) -> _Arguments:
    return _ernie_routed(block) | {"shared": _shared(block.shared_experts)}


def _ernie_vl(block: Any) -> _Arguments:
    text, vision = _ernie_routed(block.text_moe), _ernie_routed(block.vision_moe)
    count = block.num_experts
    return text | {
        "gate_up": [text["gate_up"], vision["gate_up"]],
        "router": torch.cat([text["router"], vision["router"]]),
        "bias": torch.cat([text["bias"], vision["bias"]]),
        "type_ranges": [range(count)] + 2 * [range(count, 2 * count)],  # text, image, video
        "shared": _shared(block.shared_experts),
    }


def _phi(block: Any) -> _Arguments:
    return _routed(
        block,
        block.router,
        top_k=2,  # whatever the config says
        score="sparsemixer",
        sparsemixer_epsilon=block.router.router_jitter_noise,
        renormalize=False,
    )


def _minimax_m2(block: Any) -> _Arguments:
    return _routed(block, block.gate, score="sigmoid", bias=block.e_score_correction_bias.float())


def _gemma4(layer: Any) -> _Arguments:
    if not layer.enable_moe_block:
        raise unsupported(layer, "no experts", "its config must set enable_moe_block")
    return {
        "gate_up": experts_bank(layer.experts),
        "router": layer.router.proj.weight,
        "top_k": layer.config.top_k_experts,
        "expert_scales": layer.router.per_expert_scale.float(),
    }


def _longcat(block: Any) -> _Arguments:
    return {
        "gate_up": experts_bank(block.experts),
        "router": block.router.classifier.weight,
        "top_k": block.router.top_k,
        "bias": block.router.e_score_correction_bias.float(),
        "renormalize": False,
        "scale": block.router.routed_scaling_factor,
        "identity_experts": block.experts.zero_expert_num,
    }


_FAMILIES: dict[str, Callable[[Any], _Arguments]] = {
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
