"""Every key that the formats' makers write in a quantisation config, and what becomes of it.

Makers borrow each other's keys, so one table serves them all.
"""

import fnmatch
import re
from collections.abc import Callable
from typing import Any

from ._matrices import WHOLE
from ._rules import HARMLESS, NOT_RUN, Fact, Overrides, Refused, Section, Table

_Read = Callable[[Any], object]
_FULL_NAME = re.compile(r"[\w.]*layers\.\d+\.[\w.]+")


def _harmless(keys: str) -> Table:
    return dict.fromkeys(keys.split(), HARMLESS)


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _integer(value: object) -> int:
    if type(value) is not int:
        raise ValueError("an integer")
    return value


def _word(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a string")
    return value.lower()


def _means(meanings: dict[str, object], otherwise: object = NOT_RUN) -> _Read:
    """By the first pattern that the whole word matches."""

    def read(value: object) -> object:
        word = _word(value)
        return next((m for words, m in meanings.items() if re.fullmatch(words, word)), otherwise)

    return read


def _among(words: str) -> _Read:
    return lambda value: _word(value) if re.fullmatch(words, _word(value)) else NOT_RUN


def _group_size(value: object) -> int | None:
    if isinstance(value, list):  # AutoRound's fp8 blocks, which weight_block_size states too
        return None
    if (size := _integer(value)) < -1:
        raise ValueError("positive, or -1")
    return size if size > 0 else WHOLE


def _block(value: object) -> object:
    return value or None


def _is_dynamic(value: object) -> bool:
    return value == "local" or _flag(value)


def _is_reordered(value: object) -> object:
    if isinstance(value, bool):
        return value
    return _means({"group|dynamic": True, "weight|static": False})(value)


def _version(value: object) -> object:
    """AWQ's is a layout. Other makers' is their own release."""
    return None if str(value)[:1].isdigit() else _LAYOUT.read(value)


def _listed(_: str, group: dict[str, Any]) -> list[str]:
    targets = group.get("targets") or []
    return [str(target) for target in (targets if isinstance(targets, list) else [targets])]


def _name_or_pattern(name: str, _: object) -> list[str]:
    return [name if _FULL_NAME.fullmatch(name) else f"re:.*(?:{name})"]


_METHODS = (
    *("gptq", "awq", "auto-round", "intel/auto-round", "compressed-tensors", "quark"),
    *("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "nvfp4", "bitsandbytes"),
    *("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed"),
)
_METHOD = (Refused("this method", _METHODS), Fact("method", lambda name: _word(name) or None))
_LAYOUT = Fact(
    "layout",
    _among(
        "gptq(_v2)?|gemm|fp8|(float8_)?e4m3(fn)?|dense|mixed-precision"
        "|(float|int|naive|pack|nvfp4-pack|mxfp4-pack|mxfp8)-quantized"
    ),
)
_AUTOROUND_LAYOUTS: dict[str, object] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round(:gptqmodel)?": "gptq_v2",
    "auto_round:auto_awq": "awq",
}
_BITS = Fact("bits", _integer)
_KIND = Fact(
    "kind",
    _means(
        {
            r"u?int\d*(_a?sym)?": "int",
            r"b?float\d*|(block_|mx_|nv_)?fp\d*(_e4m3|_sym|_rceil|_with_static_gs)?": "float",
        }
    ),
)
_EXPERTS_TYPE = Fact("experts_type", _means({"(mx|nv)?fp[48]|bf16": None}))
_GROUP_SIZE = Fact("group_size", _group_size)
_SYMMETRIC = Fact("symmetric", _flag)
_ROUNDS_INPUTS = Fact("rounds_inputs", bool)
_ROUNDS_OUTPUTS = Fact("rounds_outputs", lambda value: NOT_RUN if value else None)
_ROTATION = Refused("a rotation of the activations")
_ALGORITHMS = "fp8(_per_channel_per_token|_pb_wo|_block_scales)?|(w4a(8|16)_)?(nv|mx)fp4|mxfp8"
_ALGORITHM = (
    Fact("algorithm", _among(f"({_ALGORITHMS})(_awq|_fp8|_mxfp8)?|mixed_precision")),
    Fact("kind", _means({".*fp[48].*": "float"}, None)),
    Fact("inputs", _means({"fp8_per_channel_per_token": "tokens"}, None)),
    Fact("rounds_inputs", _means({"fp8_pb_wo": False}, None)),
)

# Tensors tell which modules were quantised, and their own dtypes and shapes.
_TOLD_BY_TENSORS = _harmless("""
    ignore ignored_layers exclude exclude_modules modules_to_not_convert modules_to_convert
    modules_in_block_to_quantize block_name_to_quantize to_quant_block_names quant_block_list
    module_name_preceding_first_block lm_head quantization_status is_checkpoint_fp8_serialized
    pack_dtype scale_dtype zp_dtype weight_per_tensor act_per_tensor has_zero_point pre_quant_scale
    supported_types
""")
_OF_CALIBRATION = _harmless("""
    dataset tokenizer batch_size model_seqlen pad_token_id cache_block_outputs damp_percent
    damp_auto_increment true_sequential static_groups act_group_aware hyb_act mse observer
    observer_kwargs amp iters lr minmax_lr nsamples n_samples seqlen train_bs low_gpu_mem_usage
    gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    use_quant_input model_free
""")
_OF_PROVENANCE = _harmless("""
    meta producer provider quant_library autoround_version model_name_or_path model_file_base_name
    global_compression_ratio
""")
_OF_OTHER_KERNELS = _harmless("""
    use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse
    fuse_max_seq_len modules_to_fuse dequantize run_compressed use_optimized_inference
    packed_modules_mapping
""")
_OF_ATTENTION = _harmless("""
    kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version
    kv_cache_deployment_supported kv_cache_quant_config kv_cache_post_rope kv_cache_group
    min_kv_scale softmax_quant_spec static_kv_dtype static_kv_granularity static_attention_dtype
    static_attention_granularity attention_input_activations total_num_heads total_num_kv_heads
""")
# Ways to approximate activations. The layer's own way is at least as fine.
_OF_ROUNDING = _harmless("""
    activation activation_scale_ub act_bits act_data_type act_group_size act_sym
""")
# Its tensors are refused, but it leaves fused experts as they were.
_OF_BITSANDBYTES = _harmless("""
    load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_type
    bnb_4bit_quant_storage bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload
    llm_int8_has_fp16_weight llm_int8_skip_modules llm_int8_threshold
""")

# What may be said of the whole model, or of some modules.
_MODULE: Table = {
    **_TOLD_BY_TENSORS,
    **_OF_CALIBRATION,
    **_OF_ROUNDING,
    **dict.fromkeys(["bits", "w_bit"], _BITS),
    **dict.fromkeys(["group_size", "q_group_size"], _GROUP_SIZE),
    **dict.fromkeys(["format", "checkpoint_format"], _LAYOUT),
    **dict.fromkeys(["rotation", "rotation_config", "spinquant_config"], _ROTATION),
    **dict.fromkeys(["super_bits", "super_group_size"], Refused("quantised scales")),
    **dict.fromkeys(["adapter", "lora_rank"], Refused("an adapter beside the weights")),
    "quant_algo": _ALGORITHM,
    "moe_quant_algo": Fact("experts_algorithm", _among(_ALGORITHMS)),
    "moe_quant_format": Fact("experts_layout", _LAYOUT.read),
    **dict.fromkeys(["expert_dtype", "store_dtype"], _EXPERTS_TYPE),
    "packing_format": Fact("autoround_layout", _means(_AUTOROUND_LAYOUTS, "")),
    "data_type": _KIND,
    "sym": _SYMMETRIC,
    "zero_point": Fact("awq_symmetric", lambda value: not _flag(value)),
    "desc_act": Fact("reordered", _flag),
    "fmt": Fact("fp8_type", _means({"(float8_)?e4m3(fn)?": "e4m3"})),
    "weight_block_size": Fact("block", _block),
    # Only GPTQModel writes these two, and its scales always divide.
    "weight_scale_method": Fact("divides", _means({"tensor|row|block": True})),
    "weight_scale_semantics": Fact("divides", _means({"inverse": True})),
    "scale_fmt": Fact("power_of_two", _means({"ue8m0": True, "float(32)?": False})),
    "activation_scheme": Fact("dynamic", _means({"dynamic": True, "static": False})),
    "act_dynamic": Fact("dynamic", _flag),
}

# compressed-tensors' config groups, which ModelOpt writes too.
_WEIGHTS: Table = {
    **_harmless("scale_dtype zp_dtype observer observer_kwargs"),
    "num_bits": _BITS,
    "type": _KIND,
    "symmetric": _SYMMETRIC,
    "group_size": _GROUP_SIZE,
    "strategy": (
        Fact("strategy", _among("tensor|channel|group|tensor_group|block")),
        Fact("group_size", _means({"channel": WHOLE}, None)),
    ),
    "block_structure": Fact("block", _block),
    "sub_block_structure": Fact("sub_block", lambda _: NOT_RUN),
    "actorder": Fact("reordered", _is_reordered),
    "dynamic": Fact("dynamic_weights", lambda value: NOT_RUN if _is_dynamic(value) else None),
}
_INPUTS: Table = {
    **dict.fromkeys(_WEIGHTS, HARMLESS),
    "strategy": Fact("inputs", _means({"token": "tokens", "group": "groups"}, None)),
    "dynamic": Fact("dynamic", _is_dynamic),
}
_GROUP: Table = {
    **_MODULE,
    "targets": HARMLESS,  # _listed reads it
    "weights": Section(_WEIGHTS),
    "input_activations": (_ROUNDS_INPUTS, Section(_INPUTS)),
    "output_activations": _ROUNDS_OUTPUTS,
}
_TRANSFORM_STEP: Table = {
    **_harmless("targets ignore inverse"),
    "location": Refused(
        "a transform of the activations", ("weight_input", "weight_output", "k_cache", "q_attn")
    ),
}
_TRANSFORM: Table = {
    **_harmless("type randomize requires_grad head_dim precision"),
    "apply": Section(_TRANSFORM_STEP),
}
_SPARSITY: Table = {
    **_harmless("targets ignore global_sparsity sparsity_structure registry_requires_subclass"),
    "format": Refused("weights stored as sparse", ("dense",)),
}

_SCALE_TYPE = Fact(
    "scale_type", _means({r"b?float\d*|pof2|power_of_2|(float8_)?(e8m0|e4m3)(fnu?)?": None})
)
_QUARK_WEIGHTS: Table = {
    **_harmless("""
        qscheme group_size block_size symmetric round_method zero_point_type scale_calculation_mode
        mx_element_dtype observer_cls is_scale_quant is_dynamic enable_buffer_reuse max_input_numel
    """),
    **dict.fromkeys(["scale_type", "scale_format"], _SCALE_TYPE),
    "dtype": _KIND,
    "ch_axis": Fact("channel_axis", _integer),
}
_QUARK_INPUTS: Table = {
    **dict.fromkeys(_QUARK_WEIGHTS, HARMLESS),
    "is_dynamic": Fact("dynamic", _flag),
}
_QUARK_MODULE: Table = {
    "weight": Section(_QUARK_WEIGHTS),
    "input_tensors": (_ROUNDS_INPUTS, Section(_QUARK_INPUTS)),
    "output_tensors": _ROUNDS_OUTPUTS,
    **_harmless("bias target_device"),  # a quantised bias has tensors, which are refused
}
_QUARK_ALGORITHM = Refused(
    "an algorithm that may need more than the weights",
    ("awq", "gptq", "gptaq", "qronos", "autoround", "smooth", "autosmoothquant"),
)
_PACKING = Fact("packing", _among("reorder|order"))
_QUARK_EXPORT: Table = {
    **_harmless("kv_cache_group min_kv_scale weight_format weight_merge_groups"),
    "pack_method": _PACKING,
}

_MODEL: Table = {
    **_MODULE,
    **_OF_PROVENANCE,
    **_OF_OTHER_KERNELS,
    **_OF_ATTENTION,
    **_OF_BITSANDBYTES,
    **dict.fromkeys(["quant_method", "method"], _METHOD),
    "version": Fact("layout", _version),
    "backend": Fact("backend", _means({"llm-awq": NOT_RUN}, None)),
    "is_marlin_format": Fact("layout", lambda value: NOT_RUN if _flag(value) else None),
    "awq_gemm_checkpoint": Fact("layout", lambda value: NOT_RUN if _flag(value) else None),
    # GPTQModel, AutoRound and ModelOpt
    "dynamic": Overrides(_MODULE, lambda name, _: [re.sub(r"^([+-]:)?", "re:", name)]),
    "extra_config": Overrides(_MODULE, _name_or_pattern),
    "quantized_layers": Overrides(_MODULE, _name_or_pattern),
    "modelopt_quant_config": Section(_harmless("quant_cfg algorithm")),  # its recipe
    # compressed-tensors
    "config_groups": Overrides(_GROUP, _listed, complete=True),
    "transform_config": Section({"config_groups": Overrides(_TRANSFORM, lambda *_: [])}),
    "sparsity_config": Section(_SPARSITY),
    "moe_sparsity_config": Refused("pruned or constant experts"),
    # Quark
    "layer_quant_config": Overrides(
        _QUARK_MODULE, lambda name, _: [f"re:{fnmatch.translate(name)}"], complete=True
    ),
    "layer_type_quant_config": Overrides(_QUARK_MODULE, lambda name, _: [name], complete=True),
    "global_quant_config": Overrides(_QUARK_MODULE, lambda *_: ["*"], complete=True, named=False),
    "algo_config": Section({"name": _QUARK_ALGORITHM}, others_harmless=True),
    "export": Section(_QUARK_EXPORT),
    "pack_method": _PACKING,
    "quant_mode": HARMLESS,
}
KEYS: Table = {**_MODEL, "quantization": Section(_MODEL)}  # ModelOpt's own file nests them
