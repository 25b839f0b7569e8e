"""A layer's quantisation method in vLLM, changed to run moekern.

vLLM's own method still makes the parameters and loads them. What follows loading is ours.
"""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.utils import replace_parameter

from .._context import Context, context_for
from .._errors import Error
from .._layer import Layer
from ._experts import RoutingExperts, experts_for
from ._formats import storage_of
from ._routing import recipe_of
from ._storage import Storage


class Method(FusedMoEMethodBase):
    accepts_quantized_input = False
    supports_eplb = True

    storage: Storage
    context: Context
    runners: dict[str, Any]  # vLLM's, by name. A layer's is made after its method.
    moe_kernel: Any
    experts_cls: Any
    _bound: list[int]

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """Tokens reach us in 16 bits, since moekern quantises them itself."""
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def process_weights_after_loading(self, layer: Any) -> None:
        self._finish_loading(layer)

    def _finish_loading(self, layer: Any) -> None:
        self.storage.convert(layer)
        # A reload ends with the new values at the old addresses, where graphs read them.
        if self.moe_kernel is None:
            self._make_kernel(layer)
            self._bind(layer)

    def _make_kernel(self, layer: Any) -> None:
        if routes := self._can_route(layer):
            self.experts_cls = RoutingExperts
        self.moe_quant_config = config = FUSED_MOE_UNQUANTIZED_CONFIG
        dispatcher = maybe_make_prepare_finalize(
            self.moe,
            config,
            layer._expert_routing_tables(),
            allow_new_interface=True,
            use_monolithic=routes,
        )
        limits: tuple[int, ...] = ()
        if dispatcher.activation_format.is_batched:
            limits = dispatcher.max_num_tokens_per_rank(), dispatcher.num_dispatchers()
        self.moe_kernel = FusedMoEKernel(dispatcher, self.experts_cls(self.moe, config, *limits))

    def _router(self, layer: Any) -> Any:
        return self.runners[layer.layer_name].router

    def _can_route(self, layer: Any) -> bool:
        """Tokens that travel, and the load balancer's counters, need vLLM's ids."""
        parallel = self.moe.moe_parallel_config
        if parallel.use_all2all_kernels or parallel.dp_size > 1 or parallel.enable_eplb:
            return False
        if self.moe.activation_format.is_batched or self.moe.require_decomposed_backend:
            return False
        try:
            recipe, bank = recipe_of(self._router(layer)), self.storage.bank(layer)
            Layer.check(bank, expert_map=layer.expert_map, context=self.context, **recipe)
        except Error:
            return False
        return True

    def _bind(self, layer: Any) -> None:
        options = recipe_of(self._router(layer)) if self.is_monolithic else {}
        if not self.moe.activation_format.is_batched:
            options["expert_map"] = layer.expert_map
            options["weighting"] = "input" if layer.apply_router_weight_on_input else "output"
        bank = self.storage.bank(layer)
        self.moe_kernel.fused_experts.layer = Layer(bank, context=self.context, **options)
        self._bound = self._addresses(layer)

    def _addresses(self, layer: Any) -> list[int]:
        bias = getattr(self._router(layer), "e_score_correction_bias", None)
        tensors = *layer._parameters.values(), layer.expert_map, bias
        return [tensor.data_ptr() for tensor in tensors if tensor is not None]

    def _kernel_for(self, layer: Any) -> Any:
        """Without graphs, a trainer may give the parameters other memory."""
        if not torch.compiler.is_compiling() and self._addresses(layer) != self._bound:
            self._bind(layer)
        return self.moe_kernel

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> Any:
        return self._kernel_for(layer).apply(
            x,
            *self.storage.matrices(layer),
            topk_weights,
            topk_ids,
            layer.activation,
            layer.global_num_experts,
            layer.expert_map,
            layer.apply_router_weight_on_input,
            shared_experts,
            shared_experts_input,
        )

    def apply_monolithic(
        self,
        layer: Any,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        input_ids: torch.Tensor | None = None,
    ) -> Any:
        return self._kernel_for(layer).apply_monolithic(
            x,
            *self.storage.matrices(layer),
            router_logits,
            layer.activation,
            layer.global_num_experts,
            layer.expert_map,
            layer.apply_router_weight_on_input,
            routing_sink=layer.routing_sink,
        )


class _QuantizingMethod(Method):
    """For 16-bit checkpoints that vLLM quantises to fp8 as it loads them."""

    def process_weights_after_loading(self, layer: Any) -> None:
        super(Method, self).process_weights_after_loading(layer)  # ends in _setup_kernel

    def _setup_kernel(self, layer: Any, *tensors: torch.Tensor, **input_scales: None) -> None:
        scale = self.weight_scale_name
        names = "w13_weight", "w2_weight", f"w13_{scale}", f"w2_{scale}"
        for name, tensor in zip(names, tensors, strict=True):
            replace_parameter(layer, name, tensor)
        self._finish_loading(layer)


@functools.cache
def _subclass(ours: type, theirs: type) -> type:
    # vLLM's loaders tell formats apart by the name of the method's class.
    return type(theirs.__name__, (ours, theirs), {"__module__": __name__})


def take_over(original: Any, config: Any) -> Method:
    """`original` is new, and has chosen no kernel."""
    ours = _QuantizingMethod if original.uses_meta_device else Method
    method: Method = object.__new__(_subclass(ours, original.__class__))
    method.__dict__.update(vars(original))
    method.context = context_for("device", torch.empty(0, device=method.moe.device), None)
    method.storage = storage_of(original, method.context)
    method.runners = config.compilation_config.static_forward_context
    method.experts_cls = experts_for(method.moe)
    method.supports_pre_processed_weights = False
    return method
