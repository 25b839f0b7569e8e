"""The table of model families, by `model_type`. It needs neither torch nor transformers.

`load_layer`, `layer_from_block` and the benchmark read it, and a test holds docs/models.md to it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ._errors import Error, Status

Arguments = dict[str, Any]  # keywords of Layer

# The config keys that give a keyword of Layer.
ROUTING_KEYS = {
    "scoring_func": "score",
    "norm_topk_prob": "renormalize",
    "n_group": "groups",
    "topk_group": "top_groups",
    "routed_scaling_factor": "scale",
    "router_jitter_noise": "sparsemixer_epsilon",
}
# The shared expert is as wide as so many routed ones, or has a stated width, or else that of one.
SHARED_COUNT_KEYS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
SHARED_WIDTH_KEYS = (
    "shared_intermediate_size",
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
)
SHARED_BIAS_KEYS = ("mlp_bias", "use_bias")

_SCORES = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}
_ALLOWED: dict[str, tuple[object, ...]] = {
    "topk_method": ("greedy", "group_limited_greedy"),
    "scoring_func": tuple(_SCORES),
    "moe_norm_min": (1e-12,),  # the floor of renormalize="floored"
}


class Sizes(NamedTuple):
    """Those of a config that does not state them; None if it must."""

    layers: int | None
    hidden: int
    experts: int | None
    top_k: int | None
    width: int | None


@dataclasses.dataclass(frozen=True)
class Family:
    block: str  # the class of its MoE block in transformers
    sizes: Sizes
    # The config keys that it follows, with transformers' defaults. So a key here also says that
    # it has the feature: n_group, swiglu_limit, zero_expert_num, ...
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # keywords of Layer
    layers_key: str = "num_hidden_layers"
    top_k_keys: tuple[str, ...] = ("num_experts_per_tok",)
    width_key: str = "moe_intermediate_size"
    activation_key: str = "hidden_act"
    activation: str = "silu"
    up_offset: float = 0.0
    shared: str | None = None  # the name of the shared expert's module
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

    def like(self, block: str, sizes: Sizes, **defaults: Any) -> "Family":
        """Another family with this one's recipe, and with other or further defaults."""
        return self.but(block=block, sizes=sizes, defaults={**self.defaults, **defaults})

    def but(self, **fields: Any) -> "Family":
        return dataclasses.replace(self, **fields)

    def recipe(self, figure: Callable[[str], Any]) -> Arguments:
        """The keywords that need no tensor. `figure` gives the model's value for a config key."""
        values = {key: figure(key) for key in _ALLOWED if key in self.defaults}
        for key, value in values.items():
            if value not in _ALLOWED[key]:
                rule = f"it must be {' or '.join(map(str, _ALLOWED[key]))}"
                raise Error(f"the model has {key} {value!r}; {rule}", Status.UNSUPPORTED)
        if values.get("topk_method") == "greedy":
            values |= {"n_group": 1, "topk_group": 1}
        found = {
            keyword: values[key] if key in values else figure(key)
            for key, keyword in ROUTING_KEYS.items()
            if key in self.defaults
        }
        if "score" in found:
            found["score"] = _SCORES[found["score"]]
        if "renormalize" in found:
            found["renormalize"] = bool(found["renormalize"])
        return {**self.fixed, **found}


def modal_ranges(experts: int) -> list[range]:
    """`type_ranges` for two banks of `experts`: text takes the first, images and video the next."""
    return [range(experts)] + 2 * [range(experts, 2 * experts)]


# The families whose recipes others reuse.
_MIXTRAL = Family(
    "MixtralSparseMoeBlock", Sizes(32, 4096, 8, 2, 14336), width_key="intermediate_size"
)
_QWEN3_5 = Family(
    "Qwen3_5MoeSparseMoeBlock",
    Sizes(40, 2048, 256, 8, 512),
    {"shared_expert_intermediate_size": 512},
    shared="shared_expert",
    shared_gate=True,
)
_UNGROUPED = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": True}
_V3 = Family(
    "DeepseekV3MoE",
    Sizes(61, 7168, 256, 8, 2048),
    dict(_UNGROUPED, n_group=8, topk_group=4, routed_scaling_factor=2.5, n_shared_experts=1),
    fixed={"score": "sigmoid"},
    shared="shared_experts",
    selection_bias=True,
)
_ERNIE = Family(
    "Ernie4_5_MoeSparseMoeBlock",
    Sizes(28, 2560, 64, 6, 1536),
    {"moe_num_shared_experts": 2, "moe_norm_min": 1e-12, "use_bias": False},
    fixed={"renormalize": "floored"},
    top_k_keys=("moe_k", "num_experts_per_tok"),
    shared="shared_experts",
    selection_bias=True,
)

FAMILIES = {
    "deepseek_v2": Family(
        "DeepseekV2Moe",
        Sizes(32, 4096, 64, None, 1407),
        {"topk_method": "greedy", "n_group": None, "topk_group": None}
        | {"routed_scaling_factor": 1.0, "n_shared_experts": 2, "mlp_bias": False},
        fixed={"group_rank": "max", "renormalize": False},
        shared="shared_experts",
    ),
    "deepseek_v3": _V3,
    "deepseek_v4": Family(
        "DeepseekV4SparseMoeBlock",
        Sizes(43, 4096, 256, 6, 2048),
        {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5}
        | {"swiglu_limit": 10.0, "mlp_bias": False, "vocab_size": 129280},
        shared="shared_experts",
        selection_bias=True,
        token_table=True,
    ),
    "ernie4_5_moe": _ERNIE,
    "ernie4_5_vl_moe": _ERNIE.but(block="Ernie4_5_VLMoeMoeBlock", modal_widths=(1536, 512)),
    "gemma4": Family(
        "Gemma4TextDecoderLayer",
        Sizes(30, 2304, None, None, None),
        top_k_keys=("top_k_experts",),
        activation_key="hidden_activation",
        activation="gelu_pytorch_tanh",
        expert_scales=True,
        router_scale=True,
    ),
    "glm4_moe": _V3.like("Glm4MoeMoE", Sizes(46, 4096, 128, 8, 1408), **_UNGROUPED),
    "gpt_oss": _MIXTRAL.like(
        "GptOssMLP", Sizes(36, 2880, 128, 4, 2880), swiglu_limit=7.0, swiglu_alpha=1.702
    ).but(up_offset=1, biased=True, interleaved=True, transposed=True),
    "granitemoe": _MIXTRAL.like("GraniteMoeMoE", Sizes(32, 4096, 8, 2, 11008)),
    "granitemoeshared": _MIXTRAL.like(
        "GraniteMoeSharedDecoderLayer", Sizes(32, 4096, 8, 2, 11008), shared_intermediate_size=0
    ).but(shared="shared_mlp"),
    "kimi_k2": _V3,
    "llama4": _MIXTRAL.like("Llama4TextMoe", Sizes(48, 5120, 16, 1, 8192)).but(
        fixed={"score": "sigmoid", "renormalize": False, "weighting": "input"},
        shared="shared_expert",
        transposed=True,
    ),
    "longcat_flash": Family(
        "LongcatFlashMoE",
        Sizes(28, 6144, 512, 12, 2048),
        {"routed_scaling_factor": 6.0, "zero_expert_num": 256},
        fixed={"renormalize": False},
        layers_key="num_layers",
        top_k_keys=("moe_topk", "num_experts_per_tok"),
        width_key="expert_ffn_hidden_size",
        selection_bias=True,
    ),
    "minimax_m2": _MIXTRAL.like("MiniMaxM2SparseMoeBlock", Sizes(62, 3072, 256, 8, 1536)).but(
        fixed={"score": "sigmoid"}, selection_bias=True
    ),
    "mixtral": _MIXTRAL,
    "nemotron_h": _V3.like("NemotronHMoE", Sizes(4, 4096, 8, 2, 7688)).but(
        defaults=_UNGROUPED
        | {"moe_shared_expert_intermediate_size": 7688, "mlp_bias": False, "moe_latent_size": None},
        activation_key="mlp_hidden_act",
        activation="relu2",
        gated=False,
    ),
    "olmoe": _MIXTRAL.like(
        "OlmoeSparseMoeBlock", Sizes(16, 2048, 64, 8, 2048), norm_topk_prob=False
    ),
    "phimoe": _MIXTRAL.like(
        "PhimoeSparseMoeBlock", Sizes(32, 4096, 16, 2, 6400), router_jitter_noise=0.01
    ).but(fixed={"top_k": 2, "score": "sparsemixer", "renormalize": False}),
    "qwen2_moe": _QWEN3_5.like("Qwen2MoeSparseMoeBlock", Sizes(24, 2048, 60, 4, 1408)).but(
        defaults={"norm_topk_prob": False, "shared_expert_intermediate_size": 5632}
    ),
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_moe": Family(
        "Qwen3MoeSparseMoeBlock", Sizes(24, 2048, 128, 8, 768), {"norm_topk_prob": False}
    ),
    "qwen3_next": _QWEN3_5.like(
        "Qwen3NextSparseMoeBlock", Sizes(48, 2048, 512, 10, 512), norm_topk_prob=True
    ),
}


def family_of(model_type: str | None) -> Family:
    if model_type not in FAMILIES:
        raise Error(
            f"config.json has model_type {model_type!r}; it must be one of {', '.join(FAMILIES)}",
            Status.UNSUPPORTED,
        )
    return FAMILIES[model_type]
