"""Finds the matrices of a block's banks among a checkpoint's tensors. It reads no weights."""

import dataclasses
import re

from .._activation import Activation
from .._weights import Quantization
from ._blocks import SHARED_BESIDE
from ._formats import Formats
from ._matrices import WHOLE, Matrix, Part, are_alike
from ._model import Model
from ._shards import Shard
from ._tensors import Tensors

_SPELLINGS = {
    "gate": ("gate_proj", "w1", "linear_gate"),
    "up": ("up_proj", "w3"),
    "down": ("down_proj", "w2"),
}
_SHARED_MODULES = ("shared_experts.", "shared_expert.", "shared_mlp.")
# The modules that hold gate and up fused, or else up alone, each with that of down.
_FUSED = {"gate_up_proj": "down_proj", "input_linear": "output_linear"}
_FUSED_EXPERTS = {
    "experts.gate_up_proj": "experts.down_proj",
    "input_linear": "output_linear",
    "experts.fc1": "experts.fc2",
}
_UNGATED_EXPERTS = {
    "experts.up_proj": "experts.down_proj",
    "experts.gate_and_up_projs": "experts.down_projs",  # NeMo's, which are transposed
}
# Those with a tensor each for all gates, ups and downs, and whether down is transposed.
_STACKED = {
    ("gate_proj", "up_proj", "down_proj"): False,
    ("experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2"): True,
}


@dataclasses.dataclass(frozen=True)
class StoredBank:
    """Each role has a matrix for each of this rank's experts, at its whole width."""

    ups: list[list[Matrix]]  # gate and up, or up alone
    down: list[Matrix]
    mixed: list[bool]  # for `ups` and for `down`: they differ in format, so all become plain
    width: int
    activation: Activation
    quantization: Quantization | None  # None unless gate and up are fp8
    input_scales: list[str]  # the names of the static ones, on all ranks
    down_input_scales: list[str]


@dataclasses.dataclass(frozen=True)
class BankReader:
    tensors: Tensors
    formats: Formats
    model: Model
    shard: Shard
    block: str  # what the names of the MoE block's tensors start with

    def routed(self) -> list[StoredBank]:
        model, block = self.model, self.block
        if len(model.widths) == 1 and (bank := self._fused() or self._stacked()):
            return [bank]
        banks, held = [], self.shard.experts(model.experts)
        for index, width in enumerate(model.widths):
            ids = range(index * model.experts, (index + 1) * model.experts)
            modules = [f"{block}experts.{expert}." for expert in ids]
            banks.append(
                self._separate(modules, held, width, model.family.biased, model.activation)
            )
        # Other ranks' experts, and the unused matrices that transformers saves for identity ones.
        count = len(banks) * model.experts
        ids = range(count + model.identity_experts)
        others = (str(n) for n in ids if n >= count or n % model.experts not in held)
        self.tensors.skip(rf"{re.escape(block)}experts\.(?:{'|'.join(others)})\.")
        return banks

    def shared_module(self) -> str:
        """What its tensors' names start with. Any other candidate's are left unread, so refused."""
        usual = f"{self.block}{self.model.family.shared}."
        modules = (usual, *(self.block + name for name in _SHARED_MODULES), *SHARED_BESIDE)
        return next((each for each in modules if self.tensors.matching(re.escape(each))), usual)

    def shared(self) -> StoredBank:
        model, width, module = self.model, self.model.shared_width, self.shared_module()
        biased, activation = model.shared_biased, model.shared_activation
        if not (names := self._find_fused(module, _FUSED)):
            return self._separate([module], range(1), width, biased, activation)
        first = self.formats.matrix(names[0], (2 * width, model.hidden), biased)
        down = self.formats.matrix(names[1], (model.hidden, width), biased)
        return self._bank([[*self._halves(first, width), down]], [names], width, activation)

    def _separate(
        self, modules: list[str], held: range, width: int, biased: bool, activation: Activation
    ) -> StoredBank:
        """Each of `modules` has a Linear for each matrix of one expert."""
        hidden = self.model.latent or self.model.hidden
        roles = ("gate", "up", "down") if self.model.family.gated else ("up", "down")
        shapes = [(hidden, width) if role == "down" else (width, hidden) for role in roles]
        names = [
            [self.formats.require(*(module + s for s in _SPELLINGS[role])) for role in roles]
            for module in modules
        ]
        experts = [
            [self.formats.matrix(n, s, biased) for n, s in zip(names[e], shapes, strict=True)]
            for e in held
        ]
        return self._bank(experts, names, width, activation)

    def _find_fused(self, module: str, spellings: dict[str, str]) -> list[str]:
        if not (first := self.formats.find(*(module + name for name in spellings))):
            return []
        return [first, self.formats.require(*{module + n: None for n in spellings.values()})]

    def _fused(self) -> StoredBank | None:
        model, family, shape_of = self.model, self.model.family, self.tensors.shape
        names = self._find_fused(self.block, _FUSED_EXPERTS if family.gated else _UNGATED_EXPERTS)
        if not names:
            return None
        count, hidden, width = model.experts, model.latent or model.hidden, model.widths[0]
        rows = 2 * width if family.gated else width
        with_identity = count + model.identity_experts
        saved = with_identity if shape_of(names[0])[:1] == (with_identity,) else count
        transposed = family.transposed or names[0].endswith("_projs")
        if family.transposed is None:  # one of the two may be square, but never both
            transposed = [shape_of(name)[1:2] for name in names] != [(rows,), (hidden,)]
        first = self.formats.matrix(names[0], (saved, rows, hidden), family.biased, transposed)
        down = self.formats.matrix(names[1], (count, hidden, width), family.biased, transposed)
        if family.output_bias:  # a token's weights sum to 1, so each expert may add it
            bias = self.tensors.read(name := f"{self.block}bias", shapes=[(hidden,)])
            each = bias[:, None].expand(count, hidden, 1)
            down.parts["bias"] = Part(self.tensors.prefix + name, each, (1, WHOLE))
        held = self.shard.experts(count)
        experts = [[*self._halves(first.expert(e), width), down.expert(e)] for e in held]
        return self._bank(experts, [names], width, model.activation)

    def _stacked(self) -> StoredBank | None:
        model = self.model
        count, hidden, width = model.experts, model.hidden, model.widths[0]
        for modules, transposed in _STACKED.items():
            if model.family.gated and self.formats.find(self.block + modules[0]):
                names = [self.formats.require(self.block + module) for module in modules]
                shape, biased = (count, width, hidden), model.family.biased
                roles = [self.formats.matrix(name, shape, biased) for name in names[:2]]
                down = self.formats.matrix(names[2], (count, hidden, width), biased, transposed)
                held = self.shard.experts(count)
                experts = [[role.expert(e) for role in (*roles, down)] for e in held]
                return self._bank(experts, [names], width, model.activation)
        return None

    def _halves(self, fused: Matrix, width: int) -> list[Matrix]:
        family = self.model.family
        return fused.halves(width, family.interleaved) if family.gated else [fused]

    def _bank(
        self,
        experts: list[list[Matrix]],
        names: list[list[str]],
        width: int,
        activation: Activation,
    ) -> StoredBank:
        """`experts` are this rank's, each ending with down. So do the `names`, which are those of
        every rank's, since all must quantise their inputs alike."""
        *ups, down = map(list, zip(*experts, strict=True))
        sides = [name for each in names for name in each[:-1]], [each[-1] for each in names]
        mixed = [
            not are_alike(roles) or len(set(map(self.formats.outline, side))) > 1
            for roles, side in zip((ups, [down]), sides, strict=True)
        ]
        is_fp8 = [
            first.encoding == "scaled" and not is_mixed
            for first, is_mixed in zip((ups[0][0], down[0]), mixed, strict=True)
        ]
        quantization = ups[0][0].quantization if is_fp8[0] else None
        if all(is_fp8) and down[0].quantization == "none":
            quantization = "none"
        wanted = quantization not in (None, "none") and self.formats.quantization is None
        scales: list[list[str]] = [[], []]
        if any(matrix.encoding != "plain" for expert in experts for matrix in expert):
            count = self.model.experts if len(names) == 1 else 1
            scales = [
                self.formats.static_scales(side, count, wanted and fp8)
                for side, fp8 in zip(sides, is_fp8, strict=True)
            ]
        return StoredBank(ups, down, mixed, width, activation, quantization, *scales)
