"""Gathers experts' matrices from a checkpoint's tensors into banks on a device."""

import dataclasses
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._bank import Bank
from .._errors import Error
from ._formats import Formats, Matrix
from ._model import Model
from ._shards import Shard
from ._tensors import Tensors

_SPELLINGS = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}


@dataclasses.dataclass(frozen=True)
class BankReader:
    tensors: Tensors
    formats: Formats
    model: Model
    shard: Shard
    block: str  # what the names of the MoE block's tensors start with
    device: str

    def routed(self) -> list[Bank]:
        model, block = self.model, self.block
        first = f"{block}experts.{'gate_up_proj' if model.family.gated else 'up_proj'}"
        if len(model.widths) == 1 and (
            fused := self.tensors.find(first, f"{block}input_linear.weight")
        ):
            down = self.tensors.require(f"{block}experts.down_proj", f"{block}output_linear.weight")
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
        if model.family.shared_name == "shared_mlp":  # Granite's is fused, and beside the block
            names = [f"shared_mlp.{each}_linear.weight" for each in ("input", "output")]
            first = self.formats.matrix(names[0], [(2 * width, model.hidden)], False)
            down = self.formats.matrix(names[1], [(model.hidden, width)], False)
            return self._bank([[*self._halves(first), down]], names[:1], names[1:])
        module = f"{self.block}{model.family.shared_name}."
        return self._separate([module], range(1), width, model.shared_biased)

    def _separate(self, modules: list[str], held: range, width: int, biased: bool) -> Bank:
        """Each of `modules` has a Linear for each matrix of one expert."""
        hidden = self.model.latent or self.model.hidden
        roles = ("gate", "up", "down") if self.model.family.gated else ("up", "down")
        shapes = [(hidden, width) if role == "down" else (width, hidden) for role in roles]
        names = [
            [self.tensors.require(*(f"{m}{s}.weight" for s in _SPELLINGS[role])) for role in roles]
            for m in modules
        ]
        experts = [
            [self.formats.matrix(n, [s], biased) for n, s in zip(names[e], shapes, strict=True)]
            for e in held
        ]
        firsts = [name for each in names for name in each[:-1]]
        return self._bank(experts, firsts, [each[-1] for each in names])

    def _fused(self, first_name: str, down_name: str) -> Bank:
        model, family = self.model, self.model.family
        count, hidden, width = model.experts, model.latent or model.hidden, model.widths[0]
        rows = 2 * width if family.gated else width
        shapes: list[tuple[int, ...]] = [
            (n, rows, hidden) for n in (count, count + model.identity_experts)
        ]
        stored = (family.biased, family.transposed)
        first = self.formats.matrix(first_name, shapes, *stored)
        down = self.formats.matrix(down_name, [(count, hidden, width)], *stored)
        experts = [
            [*self._halves(first.expert(e)), down.expert(e)] for e in self.shard.experts(count)
        ]
        return self._bank(experts, [first_name], [down_name])

    def _halves(self, fused: Matrix) -> list[Matrix]:
        if not self.model.family.gated:
            return [fused]
        rows = range(len(fused.values))
        halves = (rows[: len(rows) // 2], rows[len(rows) // 2 :])
        if self.model.family.interleaved:
            halves = (rows[::2], rows[1::2])
        return [fused.rows(half, "telling gate from up") for half in halves]

    def _bank(self, experts: list[list[Matrix]], firsts: list[str], downs: list[str]) -> Bank:
        """`experts` are this rank's, each ending with down. The names are those of every rank's,
        since all must quantise their inputs alike."""
        *ups, down = zip(*experts, strict=True)
        for matrices in (*ups, down):
            _check_alike(matrices)
        if any(up[0].values.dtype != down[0].values.dtype for up in ups):
            _check_alike([down[0], *(up[0] for up in ups)])
        scaled = down[0].scales is not None
        input_scales = [self._input_scale(names) if scaled else None for names in (firsts, downs)]
        cut = (self.shard.channels(down[0].values.shape[1]), "tensor_parallel")
        stacks = [self._stack([matrix.rows(*cut) for matrix in up]) for up in ups]
        down_values, down_scales, down_bias = self._stack([m.columns(*cut) for m in down])
        gated = len(ups) == 2
        parts: Any = zip(*stacks, strict=True) if gated else stacks[0]
        values, scales, bias = (None if gated and part[0] is None else part for part in parts)
        assert values is not None and down_values is not None
        return Bank(
            values,
            down_values,
            scales,
            down_scales,
            layout="gate_first" if gated else "ungated",
            activation=self.model.activation,
            gate_up_bias=bias,
            down_bias=down_bias,
            input_scale=input_scales[0],
            down_input_scale=input_scales[1],
        )

    def _input_scale(self, names: list[str]) -> Tensor | None:
        experts = self.model.experts if len(names) == 1 else 1
        if (scales := self.formats.input_scales(names, experts)) is None:
            return None
        if scales.min() != scales.max():
            warnings.warn(
                f"the input scales of {self.tensors.prefix}{names[0]} and its like range from "
                f"{scales.min():g} to {scales.max():g}; a bank has one, and takes the largest",
                stacklevel=1,
            )
        return scales.max().reshape(1).to(self.device)

    def _stack(self, matrices: list[Matrix]) -> list[Tensor | None]:
        parts = zip(*((each.values, each.scales, each.bias) for each in matrices), strict=True)
        return [None if part[0] is None else stacked(part, self.device) for part in parts]


def stacked(views: Sequence[Tensor], device: str) -> Tensor:
    """Copies one view at a time, so that the host never holds what is meant for a GPU."""
    result = torch.empty(len(views), *views[0].shape, dtype=views[0].dtype, device=device)
    for target, view in zip(result, views, strict=True):
        target.copy_(view)
    return result


def _check_alike(matrices: Sequence[Matrix]) -> None:
    first = matrices[0]
    if other := next((each for each in matrices if each.form != first.form), None):
        raise Error(
            f"{other.name} has {other.form}, but {first.name} has {first.form}; "
            "a bank's matrices must be stored alike"
        )
