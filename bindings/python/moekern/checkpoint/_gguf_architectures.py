"""GGUF's MoE architectures, by `general.architecture`, and the recipe that a file's keys give."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import _abi
from .._activation import Activation
from .._errors import Error, Status, integer, nonzero_real
from .._families import FAMILIES, Arguments
from ._gguf_files import GgufFiles
from ._model import FUNCTIONS


class Architecture(NamedTuple):
    family: str  # whose block it has
    unstated: Mapping[str, Any] = {}  # keywords of Layer, where files say nothing of them


_RAW = {"renormalize": False}
ARCHITECTURES = {
    "afmoe": Architecture("afmoe", _RAW),
    "bailingmoe": Architecture("deepseek_v2"),
    "bailingmoe2": Architecture("deepseek_v3", _RAW),
    "dbrx": Architecture("dbrx"),
    "deepseek": Architecture("deepseek_v2"),
    "deepseek2": Architecture("deepseek_v3", _RAW),  # or, with no selection bias, as "deepseek"
    "deepseek2-ocr": Architecture("deepseek_ocr2"),
    "deepseek32": Architecture("deepseek_v32", _RAW),
    "dots1": Architecture("dots1", _RAW),
    "ernie4_5-moe": Architecture("ernie4_5_moe"),
    "exaone-moe": Architecture("exaone_moe", _RAW),
    "gemma4": Architecture("gemma4"),
    "glm-dsa": Architecture("glm_moe_dsa", _RAW),
    "glm4moe": Architecture("glm4_moe", _RAW),
    "gpt-oss": Architecture("gpt_oss"),
    "granitehybrid": Architecture("granitemoehybrid"),
    "granitemoe": Architecture("granitemoeshared"),
    "hunyuan-moe": Architecture("hunyuan_v1_moe"),
    "jamba": Architecture("jamba"),
    "kimi-linear": Architecture("kimi_linear"),
    "lfm2moe": Architecture("lfm2_moe"),
    "llada-moe": Architecture("olmoe", _RAW),
    "llama": Architecture("mixtral"),
    "llama4": Architecture("llama4"),
    "mimo2": Architecture("mimo_v2_flash"),
    "minicpm": Architecture("mixtral"),
    "minimax-m2": Architecture("minimax_m2"),
    "mistral3": Architecture("mixtral"),
    "mistral4": Architecture("mistral4", _RAW),
    "nemotron_h_moe": Architecture("nemotron_h", _RAW),
    "olmoe": Architecture("olmoe", _RAW),
    "phimoe": Architecture("phimoe"),
    "qwen2moe": Architecture("qwen2_moe", _RAW),
    "qwen35moe": Architecture("qwen3_5_moe"),
    "qwen3moe": Architecture("qwen3_moe"),
    "qwen3next": Architecture("qwen3_next"),
    "qwen3vlmoe": Architecture("qwen3_vl_moe"),
    "rnd1": Architecture("qwen3_moe"),
    "step35": Architecture("step3p5", _RAW),
}
_SCORES = {1: "softmax", 2: "sigmoid"}
_CAP_KEYS = ("swiglu_clamp_exp", "swiglu_clamp_shexp")
_FOLLOWED_KEYS = (
    *("expert_count", "expert_used_count", "expert_group_count", "expert_group_used_count"),
    *("expert_gating_func", "expert_weights_norm", "expert_weights_scale", *_CAP_KEYS),
    *("expert_shared_count", "moe_latent_size"),
)
_TOLD_BY_TENSORS = (
    *("expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("moe_every_n_layers", "interleave_moe_layer_step"),
)
_OF_THE_BLOCK = re.compile("expert|moe|router|swiglu")


def architecture_name(files: GgufFiles, family: str | None) -> str:
    """`family` is the caller's, in place of the file's."""
    stated = files.keys.get("general.architecture")
    if isinstance(name := stated if family is None else family, str) and name in ARCHITECTURES:
        return name
    rule = f"it must be one of {', '.join(ARCHITECTURES)}"
    if family is not None:
        raise Error(f"family is {family!r}; for a GGUF file {rule}", Status.UNSUPPORTED)
    raise Error(
        f"{files.path} has general.architecture {stated!r}; {rule}. If its MoE block is that of "
        "one of these, name that one as the family",
        Status.UNSUPPORTED,
    )


class Keys:
    """Those under the architecture's name, with the value that holds for one layer."""

    def __init__(self, files: GgufFiles, layer: int) -> None:
        start = f"{files.keys.get('general.architecture')}."
        self._values = {
            k.removeprefix(start): v for k, v in files.keys.items() if k.startswith(start)
        }
        self._subject, self._layer = f"{files.path.name}'s {start}", layer

    def subject(self, key: str) -> str:
        return self._subject + key

    def get(self, key: str) -> Any:
        if not isinstance(value := self._values.get(key), list):
            return value
        if self._layer >= len(value):
            raise Error(
                f"{self.subject(key)} has {len(value)} values, none for layer {self._layer}"
            )
        return value[self._layer]

    def count(self, key: str, highest: int, unstated: int | None = None) -> int:
        """A 0 states nothing."""
        if not (value := self.get(key)) and unstated is not None:
            return unstated
        return integer(self.subject(key), value, 1, highest)

    def real(self, key: str) -> float | None:
        return nonzero_real(self.subject(key), value) if (value := self.get(key)) else None

    def refuse_unknown(self) -> None:
        for key in filter(_OF_THE_BLOCK.search, self._values):
            if key not in (*_FOLLOWED_KEYS, *_TOLD_BY_TENSORS) and self.get(key):
                found = f"{self.subject(key)} is {self.get(key)!r}"
                raise Error(f"{found}; moekern does not know that key", Status.UNSUPPORTED)


class Recipe:
    """One layer's. The file's keys replace what its architecture says."""

    def __init__(self, architecture: str, keys: Keys, has_selection_bias: bool) -> None:
        keys.refuse_unknown()
        if architecture == "deepseek2" and not has_selection_bias:
            architecture = "deepseek"
        name, unstated = ARCHITECTURES[architecture]
        self.family = family = FAMILIES[name]
        self.experts = keys.count("expert_count", _abi.MAX_EXPERTS)
        self.routing: Arguments = {**family.fixed, **unstated} | _stated_routing(keys, self.experts)
        usual = Activation(
            FUNCTIONS[family.activation],
            limit=family.defaults.get("swiglu_limit"),
            alpha=family.defaults.get("swiglu_alpha", 1),
            up_offset=family.up_offset,
        )
        self.activation, self.shared_activation = (
            Activation("capped_silu", limit=cap) if cap else usual
            for cap in map(keys.real, _CAP_KEYS)
        )


def _stated_routing(keys: Keys, experts: int) -> Arguments:
    groups = keys.count("expert_group_count", experts, 1)
    if experts % groups:
        found = f"{keys.subject('expert_group_count')} is {groups}"
        raise Error(f"{found}; it must divide the {experts} experts")
    top_groups = keys.count("expert_group_used_count", groups) if groups > 1 else 1
    competing = min(experts // groups * top_groups, _abi.MAX_TOP_K)
    stated: Arguments = {"groups": groups, "top_groups": top_groups}
    stated["top_k"] = keys.count("expert_used_count", competing)
    if function := keys.get("expert_gating_func"):
        if function not in _SCORES:
            found = f"{keys.subject('expert_gating_func')} is {function!r}"
            raise Error(f"{found}; it must be 1 (softmax) or 2 (sigmoid)", Status.UNSUPPORTED)
        stated["score"] = _SCORES[function]
    if (renormalize := keys.get("expert_weights_norm")) is not None:
        stated["renormalize"] = bool(renormalize)
    if scale := keys.real("expert_weights_scale"):
        stated["scale"] = scale
    return stated
