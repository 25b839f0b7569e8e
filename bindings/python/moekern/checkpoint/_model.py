"""The MoE layers that a config describes."""

from typing import Any

from .. import _abi
from .. import _recipes as recipes
from .._activation import Activation, Function
from .._errors import INT_MAX, Error, Status, integer
from ._config import Config
from ._families import Family, family_of

_EXPERTS_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K_KEYS = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")
_FUNCTIONS: dict[str, Function] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
_GPT_OSS_ALPHA = 1.702
# Keys that a recipe does not ask for, though some of its models' own code would follow them.
_FIXED: dict[object, dict[str, object]] = {
    recipes.deepseek_v2: {"scoring_func": "softmax", "norm_topk_prob": False},
    recipes.deepseek_v3: {"scoring_func": "sigmoid"},
    recipes.deepseek_v4: {"norm_topk_prob": True},
}


class Model:
    def __init__(self, values: dict[str, Any]) -> None:
        self.config = config = Config(values)
        self.family = family = family_of(config.model_type)
        config.defaults = {family.activation_key: family.activation, **family.defaults}
        sizes = family.sizes
        self.layers = _layer_count(config, family)
        self.hidden = config.size(("hidden_size",), sizes.hidden, _abi.MAX_WIDTH)
        self.experts = config.size(_EXPERTS_KEYS, sizes.experts, _abi.MAX_EXPERTS)  # in each bank
        self.top_k = config.size(_TOP_K_KEYS, sizes.top_k, _abi.MAX_TOP_K)
        self.widths = _widths(config, family)
        self.identity_experts = self._feature_size("zero_expert_num")
        self.latent = self._feature_size("moe_latent_size")
        self.activation = _activation(config, family)
        self.recipe = family.recipe(config.figure)
        for key, value in _FIXED.get(family.recipe, {}).items():
            if (stated := config.get(key)) not in (None, value):
                message = f"config.json has {key} {stated!r}; for this family it must be {value!r}"
                raise Error(message, Status.UNSUPPORTED)
        self.shared_biased = bool(family.shared_bias_key and config.get(family.shared_bias_key))
        count = family.always_shared or self._feature_size(family.shared_count_key)
        self.shared_width = count * self.widths[0] or self._feature_size(family.shared_width_key)

    def _feature_size(self, key: str | None) -> int:
        return self.config.optional_size(key) if key and key in self.family.defaults else 0


def _layer_count(config: Config, family: Family) -> int:
    for key in ("layers_block_type", "hybrid_override_pattern"):  # Nemotron-H lists its layers
        if isinstance(listed := config.get(key), list | str):
            return len(listed)
    return config.size((family.layers_key,), family.sizes.layers, INT_MAX)


def _widths(config: Config, family: Family) -> list[int]:
    key = family.width_key
    if not family.modal_widths:
        return [config.size((key,), family.sizes.width, _abi.MAX_WIDTH)]
    widths = config.get(key) or list(family.modal_widths)
    if not (isinstance(widths, list) and len(widths) == len(family.modal_widths)):
        raise Error(f"config.json has {key} {widths!r}; it must list text's and vision's")
    return [integer(f"config.json's {key}", width, 1, _abi.MAX_WIDTH) for width in widths]


def _activation(config: Config, family: Family) -> Activation:
    limit = config.figure("swiglu_limit") if "swiglu_limit" in family.defaults else None
    if config.model_type == "gpt_oss":
        return Activation(limit=limit, alpha=_GPT_OSS_ALPHA, up_offset=1)
    if (name := config.figure(family.activation_key)) not in _FUNCTIONS:
        raise Error(
            f"config.json has {family.activation_key} {name!r}; "
            f"it must be one of {', '.join(_FUNCTIONS)}",
            Status.UNSUPPORTED,
        )
    return Activation(_FUNCTIONS[name], limit=limit)
