"""Gathers experts' matrices from a checkpoint's tensors into banks on a device."""

import dataclasses
import re
from typing import Any

from torch import Tensor

from .. import _abi
from .._bank import Bank
from ._formats import Formats
from ._four_bit import GROUP_MULTIPLE
from ._matrices import Matrix, check_alike, unlike
from ._model import Model
from ._shards import Shard
from ._target import Target
from ._tensors import Tensors

_SPELLINGS = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}


@dataclasses.dataclass(frozen=True)
class BankReader:
    tensors: Tensors
    formats: Formats
    model: Model
    shard: Shard
    block: str  # what the names of the MoE block's tensors start with
    target: Target

    def routed(self) -> list[Bank]:
        model, block = self.model, self.block
        first = f"{block}experts.{'gate_up_proj' if model.family.gated else 'up_proj'}"
        if len(model.widths) == 1 and (fused := self.formats.find(first, f"{block}input_linear")):
            down = self.formats.require(f"{block}experts.down_proj", f"{block}output_linear")
            return [self._fused(fused, down)]
        banks, held = [], self.shard.experts(model.experts)
        for index, width in enumerate(model.widths):
            ids = range(index * model.experts, (index + 1) * model.experts)
            modules = [f"{block}experts.{expert}." for expert in ids]
            banks.append(self._separate(modules, held, width, model.family.biased))
        # Other ranks' experts, and the unused matrices that transformers saves for identity ones.
        count = len(banks) * model.experts
        ids = range(count + model.identity_experts)
        others = (str(n) for n in ids if n >= count or n % model.experts not in held)
        self.tensors.skip(rf"{re.escape(block)}experts\.(?:{'|'.join(others)})\.")
        return banks

    def shared(self) -> Bank:
        model, width = self.model, self.model.shared_width
        if model.family.shared == "shared_mlp":  # Granite's is fused, and beside the block
            names = [self.formats.require(f"shared_mlp.{s}_linear") for s in ("input", "output")]
            first = self.formats.matrix(names[0], (2 * width, model.hidden), False)
            down = self.formats.matrix(names[1], (model.hidden, width), False)
            return self._bank([[*self._halves(first, width), down]], width, names[:1], names[1:])
        module = f"{self.block}{model.family.shared}."
        return self._separate([module], range(1), width, model.shared_biased)

    def _separate(self, modules: list[str], held: range, width: int, biased: bool) -> Bank:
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
        firsts = [name for each in names for name in each[:-1]]
        return self._bank(experts, width, firsts, [each[-1] for each in names])

    def _fused(self, first_name: str, down_name: str) -> Bank:
        model, family = self.model, self.model.family
        count, hidden, width = model.experts, model.latent or model.hidden, model.widths[0]
        rows = 2 * width if family.gated else width
        with_identity = count + model.identity_experts
        saved = with_identity if self.tensors.shape(first_name)[:1] == (with_identity,) else count
        stored = (family.biased, family.transposed)
        first = self.formats.matrix(first_name, (saved, rows, hidden), *stored)
        down = self.formats.matrix(down_name, (count, hidden, width), *stored)
        held = self.shard.experts(count)
        experts = [[*self._halves(first.expert(e), width), down.expert(e)] for e in held]
        return self._bank(experts, width, [first_name], [down_name])

    def _halves(self, fused: Matrix, width: int) -> list[Matrix]:
        family = self.model.family
        return fused.halves(width, family.interleaved) if family.gated else [fused]

    def _bank(
        self, experts: list[list[Matrix]], width: int, firsts: list[str], downs: list[str]
    ) -> Bank:
        """`experts` are this rank's, each ending with down. The names are those of every rank's,
        since all must quantise their inputs alike."""
        check_alike([matrix for expert in experts for matrix in expert[:-1]])
        check_alike([expert[-1] for expert in experts])
        in_groups = experts[0][0].is_four_bit and experts[0][0].encoding != "nvfp4"
        channels = self.shard.channels(width, GROUP_MULTIPLE if in_groups else _abi.WIDTH_MULTIPLE)
        *uncut_ups, uncut_down = zip(*experts, strict=True)
        ups = [[matrix.rows(channels) for matrix in role] for role in uncut_ups]
        down = [matrix.columns(channels) for matrix in uncut_down]
        if _shared_traits(down[0]) != _shared_traits(ups[0][0]):
            raise unlike(uncut_down[0], uncut_ups[0][0])
        fp8 = self._fp8_options(ups[0][0], down[0], firsts, downs)
        stacks = self.target.stacks(ups)
        [(down_values, down_scales, down_bias)] = self.target.stacks([down])
        gated = len(ups) == 2
        parts: Any = zip(*stacks, strict=True) if gated else stacks[0]
        values, scales, bias = (None if gated and part[0] is None else part for part in parts)
        assert values is not None
        return Bank(
            values,
            down_values,
            scales,
            down_scales,
            layout="gate_first" if gated else "ungated",
            activation=self.model.activation,
            gate_up_bias=bias,
            down_bias=down_bias,
            **fp8,
        )

    def _fp8_options(
        self, up: Matrix, down: Matrix, firsts: list[str], downs: list[str]
    ) -> dict[str, Any]:
        if up.encoding != "scaled":
            return {}
        quantization = "none" if down.quantization == "none" else up.quantization
        wanted = quantization != "none" and self.formats.quantization is None
        return {
            "quantization": quantization,
            "first_channel": up.offset,
            "input_scale": self._input_scale(firsts, wanted),
            "down_input_scale": self._input_scale(downs, wanted),
        }

    def _input_scale(self, names: list[str], wanted: bool) -> Tensor | None:
        """A bank has one. No one scale suits experts whose own differ, so theirs are dynamic."""
        experts = self.model.experts if len(names) == 1 else 1
        scale = self.formats.static_scale(names, experts, wanted)
        return None if scale is None else scale.to(self.target.device)


def _shared_traits(matrix: Matrix) -> object:
    """What down has in common with gate and up."""
    values = None if matrix.is_four_bit else matrix.parts["values"].data.dtype
    return matrix.encoding, values, 0 if matrix.is_four_bit else matrix.offset
