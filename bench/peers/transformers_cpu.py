"""transformers' own experts, in each implementation that runs on the CPU."""

from collections.abc import Sequence

import torch
import transformers
from moekern.bench.library import Library
from moekern.bench.reference import route
from moekern.bench.runner import Peer
from moekern.bench.workload import Batch, Call
from transformers.models.granitemoe.configuration_granitemoe import GraniteMoeConfig
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeExperts

# batched_mm copies an expert's weights for every route. Past this it is only slow and huge.
_MAX_COPIED_BYTES = 1 << 29


def load(name: str) -> Peer:
    implementation = name.removeprefix("hf-")

    def prepare(library: Library, batches: Sequence[Batch]) -> Call | None:
        weights, shape = library.weights, library.weights.shape
        copied = len(batches[0].x) * shape.top_k * weights.gate_up.values[0].nbytes
        if shape.format == "fp8" or (implementation == "batched_mm" and copied > _MAX_COPIED_BYTES):
            return None
        config = GraniteMoeConfig(
            hidden_size=shape.hidden, intermediate_size=shape.width, num_local_experts=shape.experts
        )
        config._experts_implementation = implementation
        with torch.device("meta"):
            experts = GraniteMoeExperts(config)
        experts.gate_up_proj = torch.nn.Parameter(weights.gate_up.values, requires_grad=False)
        experts.down_proj = torch.nn.Parameter(weights.down.values, requires_grad=False)
        routed = {id(batch): route(weights, batch.logits) for batch in batches}

        def call(batch: Batch) -> None:
            routes = routed[id(batch)]
            batch.out.copy_(experts(batch.x, routes.ids, routes.weights.to(batch.x.dtype)))

        return call

    return Peer(
        f"the {implementation} experts of transformers {transformers.__version__}, "
        "whose routing is not timed",
        prepare,
    )
