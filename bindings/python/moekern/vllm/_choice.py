"""Which layers run on moekern. This is decided for each as it is built, before it has weights."""

import copy
import functools
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)

from .. import _abi
from .._errors import Error
from .._layer import Layer
from ._experts import experts_for
from ._method import Method, take_over

TESTED_VERSION = (0, 36)
# Subclasses that only load weights differently. Others may compute something else.
_PLAIN_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
_MODELS_WITH_OWN_KERNELS = ("ergo", "flint")

_logger = init_logger("vllm.moekern")
_vllm_method = RoutedExperts._get_quant_method
_first_layer_left: dict[str, str] = {}  # by reason


def install() -> None:
    # vLLM's registry of replacements goes by exact class, and would miss models' subclasses.
    RoutedExperts._get_quant_method = _choose_method
    if vllm.__version_tuple__[:2] != TESTED_VERSION:
        message = "moekern's plugin is tested with vLLM %d.%d, and this is %s"
        _logger.warning_once(message, *TESTED_VERSION, vllm.__version__)


def _choose_method(layer: Any, prefix: str, quant_config: Any, moe: Any) -> Any:
    make = functools.partial(_vllm_method, layer, prefix, quant_config, moe)
    try:
        _check_deployment(layer)
        with skip_checkpoint_backend_selection():  # vLLM need have no kernel of its own for it
            method = take_over(make(), get_current_vllm_config())
        _check_weights(layer, method)
    except Exception as error:  # vLLM raises it again below, if it is not about moekern
        reason = str(error) if isinstance(error, Error) else repr(error)
        first = _first_layer_left.setdefault(reason, prefix)
        _logger.warning_once("moekern leaves %s and layers like it to vLLM: %s", first, reason)
        return make()
    _logger.info_once("moekern runs the experts of %s", method.method_name)
    return method


def _check_deployment(layer: Any) -> None:
    config, moe = get_current_vllm_config(), layer.moe_config
    model_type = config.model_config and config.model_config.hf_text_config.model_type
    offload = config.offload_config
    if type(layer).__name__ not in _PLAIN_LAYERS:
        raise Error(f"{type(layer).__name__} has code of its own")
    if model_type in _MODELS_WITH_OWN_KERNELS:
        raise Error(f"the code of {model_type} needs vLLM's kernels")
    if config.parallel_config.enable_elastic_ep:
        raise Error("elastic expert parallelism is on")
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise Error("weights are offloaded")
    if envs.VLLM_STRICT_QUANT_SCHEME and layer.quant_config is not None:
        raise Error("VLLM_STRICT_QUANT_SCHEME is set, and moekern may keep activations more exact")
    if moe.in_dtype == torch.float32 and layer.quant_config is not None:
        raise Error("activations are float32; with quantised weights they must have 16 bits")
    copies = moe.num_experts if moe.activation_format.is_batched else moe.dp_size * moe.pcp_size
    if (rows := moe.max_num_tokens * copies) > _abi.MAX_TOKENS:
        raise Error(f"a call may have {rows} rows; it must have at most {_abi.MAX_TOKENS}")
    experts = experts_for(moe)
    supported, reason = experts.is_supported_config(experts, moe, None, None, moe.activation_format)
    if not supported:
        raise Error(f"its {reason}")


def _check_weights(layer: Any, method: Method) -> None:
    """Makes the layer's weights on the meta device, and asks the library about them."""
    moe = layer.moe_config
    trial = copy.copy(layer)
    trial._parameters = {}
    hidden, width = method.maybe_roundup_sizes(
        moe.hidden_dim, moe.intermediate_size_per_partition, moe.in_dtype, moe.moe_parallel_config
    )
    with torch.device("meta"):
        method.create_weights(
            layer=trial,
            num_experts=moe.num_local_experts,
            hidden_size=hidden,
            intermediate_size_per_partition=width,
            params_dtype=layer.params_dtype,
            weight_loader=trial.weight_loader,
            global_num_experts=moe.num_experts,
        )
    method.storage.convert(trial)
    Layer.check(method.storage.bank(trial), top_k=moe.experts_per_token, context=method.context)
