"""Real models' recipes: their settings, seeded weights and batches, and their routes in torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from moekern.bench import ACTIVATIONS, FAMILIES
from moekern.bench.grid import SHAPES, Cell, Shape
from moekern.bench.reference import Expected, Routes, choose
from moekern.bench.workload import BIAS_DEVIATION, Batch, make_batches, make_matrix, make_weights
from torch import Tensor

# The layer's router sums in another order than torch, which may reorder keys this close.
_ROUTER_MARGIN = 2e-4
# By a family's function and its limit.
_ACTIVATIONS = {
    (options.get("function", "silu"), options.get("limit")): name
    for name, (_, options) in ACTIVATIONS.items()
}


@dataclass(frozen=True)
class Model:
    name: str
    routed: Shape
    score: str
    renormalize: bool
    selection_bias: bool
    shared_gate: bool
    shared_width: int = 0
    vision_width: int = 0  # of as many experts again, for the half of the tokens that have type 1
    redundant: int = 0  # so many experts have a second slot, and every expert's load is counted

    @property
    def plain(self) -> Shape:
        """SwiGLU experts of the same sizes and format, with nothing added."""
        return replace(
            self.routed, activation="swiglu", biases=False, per_tensor=False, weighting="output"
        )

    @property
    def types(self) -> int:
        return 2 if self.vision_width else 1

    @property
    def logits(self) -> int:
        return self.types * self.routed.experts


def _model(name: str, model_type: str, shape: Shape, **sizes: int) -> Model:
    """The recipe is its family's. Sizes, groups and the scale are those of `shape`."""
    family = FAMILIES[model_type]
    recipe = family.recipe(family.defaults.get)
    activation = _ACTIVATIONS[family.activation, family.defaults.get("swiglu_limit")]
    weighting = recipe.get("weighting", "output")
    routed = replace(shape, activation=activation, biases=family.biased, weighting=weighting)
    score, renormalize = recipe.get("score", "softmax"), bool(recipe.get("renormalize", True))
    bias, gate = family.selection_bias, family.shared_gate
    return Model(name, routed, score, renormalize, bias, gate, **sizes)


_MAVERICK = replace(SHAPES["maverick-tp8"], per_tensor=True)
_NANO = Shape("", 2688, 1856, 128, 6, "bf16", scale=2.5)
_ERNIE = Shape("", 2560, 1536, 64, 6, "bf16")
MODELS = {
    model.name: model
    for model in (
        _model("dsv3-tp8-shared", "deepseek_v3", SHAPES["dsv3-tp8"], shared_width=256),
        _model("dsv3-tp8-replicas", "deepseek_v3", SHAPES["dsv3-tp8"], redundant=32),
        _model("qwen3-next-fp8", "qwen3_next", SHAPES["qwen3-next-fp8"], shared_width=512),
        _model("maverick-tp8", "llama4", _MAVERICK, shared_width=1024),
        _model("gpt-oss-20b", "gpt_oss", Shape("", 2880, 2880, 32, 4, "bf16")),
        _model("nemotron-3-nano", "nemotron_h", _NANO, shared_width=3712),
        _model("ernie-4.5-vl", "ernie4_5_vl_moe", _ERNIE, shared_width=3072, vision_width=512),
    )
}


class ModelWeights:
    """A model's weights for so many `calls`.

    Every token meets the router and the shared expert, so they would stay in L2 from call to
    call. Each call therefore has its own, as each layer of a model does.
    """

    def __init__(self, model: Model, calls: int, device: torch.device) -> None:
        self.model = model
        routed = model.routed
        shapes = [replace(routed, experts=routed.experts + model.redundant)]
        if model.vision_width:
            shapes.append(replace(routed, width=model.vision_width))
        self.banks = [make_weights(shape, device, seed) for seed, shape in enumerate(shapes)]
        self.shared = None
        if model.shared_width:
            shape = replace(routed, experts=calls, width=model.shared_width, weighting="output")
            self.shared = make_weights(shape, device, seed=2)

        random = torch.Generator(device).manual_seed(3 << 24)
        dense = replace(routed, experts=calls, format="bf16")
        self.routers = make_matrix(dense, 1, model.logits, routed.hidden, random)
        gate = make_matrix(dense, 1, 1, routed.hidden, random).values[0, 0]
        self.shared_gate = gate if model.shared_gate else None
        # Softmax scores lie closer together than sigmoid ones.
        deviation = BIAS_DEVIATION / (10 if model.score == "softmax" else 1)
        bias = torch.randn(model.logits, generator=random, device=device) * deviation
        self.bias = bias if model.selection_bias else None

        experts = torch.arange(routed.experts, dtype=torch.int32, device=device)
        second = torch.where(experts < model.redundant, experts + routed.experts, -1)
        self.replica_slots = torch.stack([experts, second], 1)
        self.replica_counts = (self.replica_slots >= 0).sum(1, dtype=torch.int32)

    def make_batches(self, tokens: int) -> list[Batch]:
        """Their logits are those of each call's router."""
        device, bias = self.routers.values.device, self.routers.bias
        batches = make_batches(Cell(self.model.routed, "uniform", tokens), [], device)
        for call, batch in enumerate(batches):
            logits = batch.x.float() @ self.routers.values[call].float().T
            types = (torch.arange(tokens, device=device) + call) % self.model.types
            batches[call] = replace(
                batch,
                logits=logits if bias is None else logits + bias[call],
                types=types.int() if self.model.types > 1 else None,
            )
        return batches

    def expected(self, batches: Sequence[Batch]) -> Expected:
        """Its last bank is that of the shared experts, if there are any."""
        routes = self._route(batches)
        tokens, device = len(batches[0].x), routes.ids.device
        places = torch.arange(len(routes.ids), device=device)
        calls, rows = places // tokens, places % tokens
        if self.model.redundant:
            routes = replace(routes, ids=self._slots(routes.ids, rows))
        if self.shared is None:
            return Expected(self.banks, batches, routes)
        shared_ids = sum(bank.shape.experts for bank in self.banks) + calls
        shared_weights = torch.ones(len(calls), device=device)
        if self.shared_gate is not None:
            products = [batch.x.float() @ self.shared_gate.float() for batch in batches]
            shared_weights = torch.cat(products).sigmoid()
        ids = torch.column_stack([routes.ids, shared_ids])
        weights = torch.column_stack([routes.weights, shared_weights])
        return Expected([*self.banks, self.shared], batches, Routes(ids, weights, routes.decided))

    def _route(self, batches: Sequence[Batch]) -> Routes:
        model = self.model
        logits = torch.cat([batch.logits for batch in batches])
        if types := [batch.types for batch in batches if batch.types is not None]:
            expert_types = torch.arange(model.logits, device=logits.device) // model.routed.experts
            logits = logits.masked_fill(expert_types != torch.cat(types)[:, None], -torch.inf)
        scores = logits.softmax(-1) if model.score == "softmax" else logits.sigmoid()
        keys = logits
        if self.bias is not None:
            keys = (scores + self.bias).masked_fill(logits.isinf(), -torch.inf)
        return choose(model.routed, keys, scores, model.renormalize, _ROUTER_MARGIN)

    def _slots(self, ids: Tensor, rows: Tensor) -> Tensor:
        mixed = rows ^ rows >> 7
        mixed = (mixed ^ mixed << 9) & 0xFFFFFFFF
        mixed = mixed ^ mixed >> 13
        return self.replica_slots[ids, mixed[:, None] % self.replica_counts[ids]].long()

    def least_work(
        self, expected: Expected, tokens: int, router: bool
    ) -> tuple[float, dict[str, float]]:
        """The bytes that any implementation must move, and its FLOPs by format."""
        shapes = [bank.shape for bank in (*self.banks, self.shared) if bank]
        least_bytes, flops = float(tokens * shapes[0].token_bytes), {"bf16": 0.0, "fp8": 0.0}
        for shape, experts, routes in zip(
            shapes, expected.experts_used, expected.routes_taken, strict=True
        ):
            least_bytes += experts * shape.expert_bytes
            flops[shape.format] += 2 * routes * shape.expert_values
        if not router:
            return least_bytes + 4 * tokens * self.model.logits, flops
        flops["bf16"] += 2 * tokens * self.routers.values[0].numel()
        return least_bytes + self.routers.values[0].nbytes, flops
