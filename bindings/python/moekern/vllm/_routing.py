"""vLLM's routers as moekern's routing options."""

from typing import Any

import torch

from .._errors import Error

# Exact names, since a subclass may route in any way.
_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter")
_EXTRAS = ("custom_routing_function", "_hash_indices_table", "bias_vl")
_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


def recipe_of(router: Any) -> dict[str, Any]:
    """The options of a `Layer` that routes as `router` does."""
    kind = type(router).__name__
    if (
        kind not in _ROUTERS
        or any(getattr(router, name, None) is not None for name in _EXTRAS)
        or getattr(router, "num_fused_shared_experts", 0) > 0
        or router.scoring_func not in _SCORES
    ):
        raise Error(f"{kind} does more than choose by the logits")
    bias: torch.Tensor | None = getattr(router, "e_score_correction_bias", None)
    recipe = {
        "top_k": router.top_k,
        "score": _SCORES[router.scoring_func],
        "renormalize": bool(router.renormalize),
        "scale": getattr(router, "routed_scaling_factor", 1.0),
        "bias": bias,
    }
    if getattr(router, "use_grouped_topk", kind == "GroupedTopKRouter"):
        groups = router.num_expert_group
        if router.global_num_experts <= groups:
            raise Error("vLLM ignores groups of one expert")
        rank = "max" if bias is None else "top2_sum"
        recipe |= {"groups": groups, "top_groups": router.topk_group, "group_rank": rank}
    elif kind == "CPURouter" and router.scoring_func == "softmax":  # which reads neither
        recipe |= {"scale": 1.0, "bias": None}
    return recipe
