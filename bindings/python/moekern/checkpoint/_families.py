"""What each family's checkpoints hold, and transformers' values for the keys a config omits."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .. import _recipes as recipes
from .._errors import Error, Status


class Sizes(NamedTuple):
    """Those of a config that does not state them; None if it must."""

    layers: int | None
    hidden: int
    experts: int | None
    top_k: int | None
    width: int | None


@dataclasses.dataclass(frozen=True)
class Family:
    sizes: Sizes
    recipe: Callable[[recipes.Figures], recipes.Arguments]
    # A key here also says that the family has the feature: swiglu_limit, zero_expert_num, ...
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    layers_key: str = "num_hidden_layers"
    top_k_keys: tuple[str, ...] = ("num_experts_per_tok",)
    width_key: str = "moe_intermediate_size"
    activation_key: str = "hidden_act"
    activation: str = "silu"
    up_offset: float = 0.0
    # The shared expert's width is that of so many routed ones, or is stated, or is that of one.
    shared_count_key: str | None = None
    shared_width_key: str | None = None
    always_shared: bool = False
    shared_name: str = "shared_experts"
    shared_bias_key: str | None = None
    shared_gate: bool = False
    selection_bias: bool = False
    token_table: bool = False  # in some layers, in place of the selection bias
    expert_scales: bool = False
    biased: bool = False  # the router and the routed experts
    gated: bool = True
    interleaved: bool = False
    transposed: bool = False  # fused tensors only
    modal_widths: tuple[int, ...] = ()  # the default widths, if each modality has a bank
    router_scale: bool = False  # the caller scales the router's input, which is not the experts'


def _one_width(sizes: Sizes, recipe: Any, defaults: dict[str, Any], **more: Any) -> Family:
    """A family whose experts have the config's plain intermediate_size."""
    return Family(sizes, recipe, defaults, width_key="intermediate_size", **more)


def _qwen_with_shared(sizes: Sizes, recipe: Any, width: int, **defaults: Any) -> Family:
    key = "shared_expert_intermediate_size"
    return Family(
        sizes,
        recipe,
        defaults | {key: width},
        shared_width_key=key,
        shared_name="shared_expert",
        shared_gate=True,
    )


def _v3_routing(groups: int, top_groups: int, scale: float) -> dict[str, Any]:
    return {
        "n_group": groups,
        "topk_group": top_groups,
        "routed_scaling_factor": scale,
        "norm_topk_prob": True,
    }


def _like_v3(sizes: Sizes, routing: dict[str, Any]) -> Family:
    key = "n_shared_experts"
    defaults = routing | {key: 1}
    return Family(sizes, recipes.deepseek_v3, defaults, shared_count_key=key, selection_bias=True)


_GRANITE = Sizes(32, 4096, 8, 2, 11008)
_DEEPSEEK_V3 = _like_v3(Sizes(61, 7168, 256, 8, 2048), _v3_routing(8, 4, 2.5))
_ERNIE = Family(
    Sizes(28, 2560, 64, 6, 1536),
    recipes.ernie,
    {"moe_num_shared_experts": 2, "moe_norm_min": 1e-12, "use_bias": False},
    top_k_keys=("moe_k", "num_experts_per_tok"),
    shared_count_key="moe_num_shared_experts",
    shared_bias_key="use_bias",
    selection_bias=True,
)

FAMILIES = {
    "deepseek_v2": Family(
        Sizes(32, 4096, 64, None, 1407),
        recipes.deepseek_v2,
        {
            "topk_method": "greedy",
            "n_group": None,
            "topk_group": None,
            "routed_scaling_factor": 1.0,
            "n_shared_experts": 2,
            "mlp_bias": False,
        },
        shared_count_key="n_shared_experts",
        shared_bias_key="mlp_bias",
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v4": Family(
        Sizes(43, 4096, 256, 6, 2048),
        recipes.deepseek_v4,
        {
            "scoring_func": "sqrtsoftplus",
            "routed_scaling_factor": 1.5,
            "swiglu_limit": 10.0,
            "mlp_bias": False,
            "vocab_size": 129280,
        },
        always_shared=True,
        shared_bias_key="mlp_bias",
        selection_bias=True,
        token_table=True,
    ),
    "ernie4_5_moe": _ERNIE,
    "ernie4_5_vl_moe": dataclasses.replace(_ERNIE, modal_widths=(1536, 512)),
    "gemma4": Family(
        Sizes(30, 2304, None, None, None),
        recipes.mixtral,
        top_k_keys=("top_k_experts",),
        activation_key="hidden_activation",
        activation="gelu_pytorch_tanh",
        expert_scales=True,
        router_scale=True,
    ),
    "glm4_moe": _like_v3(Sizes(46, 4096, 128, 8, 1408), _v3_routing(1, 1, 1.0)),
    "gpt_oss": _one_width(
        Sizes(36, 2880, 128, 4, 2880),
        recipes.mixtral,
        {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        up_offset=1,
        biased=True,
        interleaved=True,
        transposed=True,
    ),
    "granitemoe": _one_width(_GRANITE, recipes.mixtral, {}),
    "granitemoeshared": _one_width(
        _GRANITE,
        recipes.mixtral,
        {"shared_intermediate_size": 0},
        shared_width_key="shared_intermediate_size",
        shared_name="shared_mlp",
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "llama4": _one_width(
        Sizes(48, 5120, 16, 1, 8192),
        recipes.llama4,
        {},
        always_shared=True,
        shared_name="shared_expert",
        transposed=True,
    ),
    "longcat_flash": Family(
        Sizes(28, 6144, 512, 12, 2048),
        recipes.longcat,
        {"routed_scaling_factor": 6.0, "zero_expert_num": 256},
        layers_key="num_layers",
        top_k_keys=("moe_topk", "num_experts_per_tok"),
        width_key="expert_ffn_hidden_size",
        selection_bias=True,
    ),
    "minimax_m2": _one_width(
        Sizes(62, 3072, 256, 8, 1536), recipes.minimax_m2, {}, selection_bias=True
    ),
    "mixtral": _one_width(Sizes(32, 4096, 8, 2, 14336), recipes.mixtral, {}),
    "nemotron_h": Family(
        Sizes(4, 4096, 8, 2, 7688),
        recipes.deepseek_v3,
        _v3_routing(1, 1, 1.0)
        | {"moe_shared_expert_intermediate_size": 7688, "mlp_bias": False, "moe_latent_size": None},
        activation_key="mlp_hidden_act",
        activation="relu2",
        shared_width_key="moe_shared_expert_intermediate_size",
        shared_bias_key="mlp_bias",
        selection_bias=True,
        gated=False,
    ),
    "olmoe": _one_width(Sizes(16, 2048, 64, 8, 2048), recipes.qwen, {"norm_topk_prob": False}),
    "phimoe": _one_width(Sizes(32, 4096, 16, 2, 6400), recipes.phi, {"router_jitter_noise": 0.01}),
    "qwen2_moe": _qwen_with_shared(
        Sizes(24, 2048, 60, 4, 1408), recipes.qwen, 5632, norm_topk_prob=False
    ),
    "qwen3_5_moe": _qwen_with_shared(Sizes(40, 2048, 256, 8, 512), recipes.mixtral, 512),
    "qwen3_moe": Family(Sizes(24, 2048, 128, 8, 768), recipes.qwen, {"norm_topk_prob": False}),
    "qwen3_next": _qwen_with_shared(
        Sizes(48, 2048, 512, 10, 512), recipes.qwen, 512, norm_topk_prob=True
    ),
}


def family_of(model_type: str | None) -> Family:
    if model_type not in FAMILIES:
        raise Error(
            f"config.json has model_type {model_type!r}; it must be one of {', '.join(FAMILIES)}",
            Status.UNSUPPORTED,
        )
    return FAMILIES[model_type]
