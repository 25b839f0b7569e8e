"""Finds a layer's MoE block among the tensors of a GGUF file. It reads no weights."""

import os
import re

import torch

from .. import _abi
from .._activation import Activation
from .._blocks import GGUF_BLOCKS
from .._errors import INT_MAX, Error, Status
from .._weights import Quantization
from ._banks import StoredBank
from ._blocks import DenseLayerError
from ._checkpoint import Layers, StoredBlock
from ._gguf_architectures import Keys, Recipe, architecture_name
from ._gguf_files import ENCODINGS, GgufFiles
from ._matrices import WHOLE, Matrix, Part
from ._norms import StoredLatent
from ._routers import StoredRouting
from ._shards import Shard
from ._target import Target
from ._tensors import Places, Tensors

_LAYER = re.compile(r"blk\.(\d+)\.")
_BLOCK = r"ffn_gate_inp|ffn_\w*(?:exps|shexp)|ffn_latent|exp_probs"
_SHARED = r"ffn_\w*_shexp\."
_SELECTION_BIAS = "exp_probs_b.bias"


class GgufCheckpoint(Layers):
    def __init__(
        self, source: str | os.PathLike[str], revision: str | None, family: str | None
    ) -> None:
        self._files = files = GgufFiles(source, revision)
        self._described_by = files.path.name
        self.family = architecture_name(files, family)
        keys = Keys(files, 0)
        self.layers = keys.count("block_count", INT_MAX)
        self.decoder_layers = self.layers - keys.count("nextn_predict_layers", self.layers - 1, 0)
        self._places = {}
        for name, entry in files.entries.items():
            if match := _LAYER.match(name):
                places = self._places.setdefault(int(match[1]), {match[0]: {}})
                places.setdefault(match[0], {})[name[match.end() :]] = entry.file.name

    def block(
        self, layer: int, shard: Shard, target: Target, quantization: Quantization | None = None
    ) -> StoredBlock:
        if (layer := self.check_layer(layer)) not in self._places:
            raise Error(f"{self._described_by} has no tensor named like blk.{layer}.*")
        tensors = _GgufTensors(self._files, layer, self._places[layer])
        if not tensors.matching(_BLOCK):
            raise DenseLayerError(
                f"blk.{layer} has no experts' tensors; it is dense, not an MoE layer"
            )
        keys = Keys(self._files, layer)
        recipe = Recipe(self.family, keys, bool(tensors.find(_SELECTION_BIAS)))
        block = _BlockReader(tensors, keys, recipe, shard).block()
        block.admit_to(target)  # the shared gate is left out, since converters widen it to F32
        tensors.refuse_unread(_BLOCK)
        return block


class _GgufTensors(Tensors):
    """A quantised tensor has the shape of its weights."""

    def __init__(self, files: GgufFiles, layer: int, places: Places) -> None:
        super().__init__(files, layer, places)
        self._entries = files.entries

    def shape(self, name: str) -> tuple[int, ...]:
        return self.stored_as(name)[1]

    def stored_as(self, name: str) -> tuple[str, tuple[int, ...]]:
        entry = self._entries[self.prefix + self.require(name)]
        return entry.type, entry.shape

    def matrix(self, module: str, *shape: int, biased: bool = False) -> Matrix:
        """Writers leave out a first side of 1, or keep it."""
        kind, found = self.stored_as(name := f"{module}.weight")
        if found != shape and (1, *found) != shape:
            raise self.wrong_shape(name, shape)
        encoding = ENCODINGS.get(kind, "plain")
        data = self.read(name) if encoding == "plain" else self.read(name, [torch.uint8])
        cell = 1, GGUF_BLOCKS.get(encoding, (1, 1))[0]
        parts = {"values": Part(self.prefix + name, data if found == shape else data[None], cell)}
        if biased:
            bias = self.read(name := f"{module}.bias", shapes=[shape[:-1]])
            parts["bias"] = Part(self.prefix + name, bias[..., None], (1, WHOLE))
        return Matrix(encoding, parts, stays_mapped=True)


class _BlockReader:
    def __init__(self, tensors: _GgufTensors, keys: Keys, recipe: Recipe, shard: Shard) -> None:
        self._tensors, self._keys, self._recipe, self._shard = tensors, keys, recipe, shard
        self._family = recipe.family
        self._hidden = keys.count("embedding_length", _abi.MAX_WIDTH)

    def block(self) -> StoredBlock:
        tensors, recipe, hidden = self._tensors, self._recipe, self._hidden
        latent, inner = None, self._keys.count("moe_latent_size", _abi.MAX_WIDTH, 0)
        if inner:
            into = tensors.matrix("ffn_latent_down", inner, hidden)
            out_of = tensors.matrix("ffn_latent_up", hidden, inner)
            latent = StoredLatent(inner, into, out_of, None, None)
        routed = self._bank("exps", (recipe.experts,), inner or hidden, recipe.activation)
        shared, gate = self._shared()
        routing = self._routing()
        return StoredBlock(tensors, hidden, recipe.experts, routing, [routed], shared, gate, latent)

    def _routing(self) -> StoredRouting:
        tensors, family, experts = self._tensors, self._family, self._recipe.experts
        router, names = tensors.matrix("ffn_gate_inp", experts, self._hidden), {}
        if family.biased:
            names["router_bias"] = "ffn_gate_inp.bias"
        if family.expert_scales:
            names["expert_scales"] = "ffn_down_exps.scale"
        if family.router_scale:
            tensors.skip_names(["ffn_gate_inp.scale"])
        if family.selection_bias and tensors.find(_SELECTION_BIAS):
            names["bias"] = _SELECTION_BIAS
        for name in names.values():
            tensors.read(name, shapes=[(experts,), (1, experts)])
        options = self._recipe.routing | {"needs_router_input": family.router_scale}
        return StoredRouting(options, [router], names, None, 0)

    def _shared(self) -> tuple[StoredBank | None, Matrix | None]:
        """The shared expert and its gate."""
        tensors, family = self._tensors, self._family
        if not family.shared or not (
            tensors.matching(_SHARED) or self._keys.get("expert_shared_count")
        ):
            return None, None
        if not self._shard.has_shared:
            tensors.skip(_SHARED)
            return None, None
        bank = self._bank("shexp", (), self._hidden, self._recipe.shared_activation)
        gate = tensors.matrix("ffn_gate_inp_shexp", 1, self._hidden) if family.shared_gate else None
        return bank, gate

    def _bank(
        self, suffix: str, experts: tuple[int, ...], hidden: int, activation: Activation
    ) -> StoredBank:
        """`experts` is the first side of its tensors, if they have that."""
        tensors, family = self._tensors, self._family
        shape = tensors.shape(name := f"ffn_down_{suffix}.weight")
        if not shape or any(side % _abi.WIDTH_MULTIPLE or not side for side in shape[-2:]):
            rule = f"moekern runs only widths that are multiples of {_abi.WIDTH_MULTIPLE}"
            found = f"{tensors.prefix}{name} has shape {list(shape)}"
            raise Error(f"{found}; {rule}", Status.UNSUPPORTED)
        width = shape[-1]

        def role(module: str, outputs: int, inputs: int) -> list[Matrix]:
            whole = tensors.matrix(
                f"ffn_{module}_{suffix}", *experts, outputs, inputs, biased=family.biased
            )
            return list(map(whole.expert, self._shard.experts(*experts))) if experts else [whole]

        if family.gated and tensors.find(f"ffn_gate_up_{suffix}.weight"):
            pairs = [each.halves(width, False) for each in role("gate_up", 2 * width, hidden)]
            ups = [[pair[half] for pair in pairs] for half in (0, 1)]
        else:
            ups = [role(each, width, hidden) for each in ("gate", "up")[not family.gated :]]
        names = [each[0].name.removeprefix(tensors.prefix) for each in ups]
        if len(set(types := [tensors.stored_as(name)[0] for name in names])) > 1:
            raise Error(
                f"{ups[0][0].name} has type {types[0]}, but {ups[1][0].name} has {types[1]}; "
                "gate and up must share their type",
                Status.UNSUPPORTED,
            )
        down = role("down", hidden, width)
        return StoredBank(ups, down, [False, False], width, activation, None, [], [])
