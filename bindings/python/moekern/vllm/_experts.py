"""moekern's layer behind each of vLLM's three interfaces for a kernel."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.platforms import current_platform

from .._layer import Layer
from ._storage import ACTIVATIONS


class _Experts(mk.FusedMoEExperts):
    layer: Layer  # holds the weights, so calls ignore those that vLLM passes

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.PaddedStandard  # an id of -1 adds nothing

    @staticmethod
    def _supports_current_device() -> bool:
        return bool(current_platform.is_cuda() or current_platform.is_cpu())

    @staticmethod
    def _supports_parallel_config(parallel: Any) -> bool:
        """These dispatchers work with only their own kernels."""
        return not (
            parallel.use_passthrough_all2all
            or parallel.use_moonep_kernels
            or parallel.use_mori_epv1_kernels
            or parallel.use_mori_epv2_kernels
        )

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value.removesuffix("_no_mul") in ACTIVATIONS

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return weight_key is None and activation_key is None  # vLLM is told of no quantisation

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True


class RoutingExperts(_Experts, mk.FusedMoEExpertsMonolithic):
    """Takes logits, and so decodes in one launch."""

    @staticmethod
    def supports_routing_replay_capture() -> bool:
        return True

    def apply(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        routing_replay_out: torch.Tensor | None,
        **unused: Any,
    ) -> torch.Tensor:
        if routing_replay_out is None:
            return self.layer(hidden_states, logits=router_logits)
        ids = torch.empty_like(routing_replay_out, dtype=torch.int32)
        output = self.layer(hidden_states, logits=router_logits, chosen_ids=ids)
        routing_replay_out.copy_(ids)
        return output


class Experts(_Experts, mk.FusedMoEExpertsModular):
    """Takes the ids and weights of vLLM's router."""

    def router_weight_application(self) -> Any:
        return mk.RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(
        self, x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, ids: torch.Tensor
    ) -> tuple[int, ...]:
        """Without the width, which only vLLM's scratch depends on."""
        return len(w1), x.shape[-2], 0, x.shape[-1], ids.shape[1]

    def workspace_shapes(
        self, tokens: int, width: int, hidden: int, *unused: Any
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **unused: Any,
    ) -> None:
        self.layer(hidden_states, ids=topk_ids, weights=topk_weights.float(), out=output)


class BatchedExperts(Experts):
    """Takes [E, M, H], in which each local expert's first rows are its tokens."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def router_weight_application(self) -> Any:
        return mk.RouterWeightApplication.PREPARE

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, tokens: int, width: int, hidden: int, *unused: Any
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.layer.experts, tokens, hidden)

    def apply(  # type: ignore[override]
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        expert_tokens_meta: Any,
        **unused: Any,
    ) -> None:
        experts, rows = (
            torch.arange(size, dtype=torch.int32, device=output.device) for size in output.shape[:2]
        )
        counts = expert_tokens_meta.expert_num_tokens[: len(experts), None]
        ids = torch.where(rows < counts, experts[:, None], -1).view(-1, 1)
        weights = torch.ones_like(ids, dtype=torch.float32)
        self.layer(hidden_states.flatten(0, 1), ids=ids, weights=weights, out=output.flatten(0, 1))


def experts_for(moe: Any) -> type[Experts]:
    return BatchedExperts if moe.activation_format.is_batched else Experts
