"""A layer's MoE block as a checkpoint stores it, found and checked before any weights are read.

`load_layer` makes a Layer of it, and `moekern inspect` describes it.
"""

import abc
import dataclasses
import itertools
import re

from .._errors import INT_MAX, Error, integer
from .._weights import Quantization
from ._banks import BankReader, StoredBank
from ._blocks import find_block, refuse_adapter, scope_of
from ._config import QUANTIZATION_KEYS, Config, count
from ._files import Files
from ._formats import Formats
from ._matrices import Matrix
from ._model import Model, layer_count
from ._model_keys import check_keys
from ._norms import StoredLatent, find_latent
from ._quantizer import Quantizer
from ._routers import StoredRouting, find_routing
from ._shards import Shard
from ._target import Target
from ._tensors import Places, Tensors, by_layer

_PREDICTORS_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


@dataclasses.dataclass(frozen=True)
class StoredBlock:
    tensors: Tensors
    hidden: int  # of the layer's input and output
    experts: int  # in each bank, over all ranks
    routing: StoredRouting | None
    routed: list[StoredBank]
    shared: StoredBank | None
    shared_gate: Matrix | None
    latent: StoredLatent | None
    _: dataclasses.KW_ONLY
    banks: int = 1  # of experts that compete
    routed_shared: int = 0  # the experts of a further bank, which every token chooses
    identity_experts: int = 0
    averaged: bool = False  # the shared expert's weight is a half

    def admit_to(self, target: Target, *others: Matrix | None) -> None:
        """Its banks, `others` that have a say in the calls' dtype, its latent and its routers."""
        for bank in filter(None, [*self.routed, self.shared]):
            for role in (*bank.ups, bank.down):
                for matrix in role:
                    target.admit(matrix)
        latent = (self.latent.input, self.latent.output) if self.latent else ()
        for matrix in filter(None, (*others, *latent)):
            target.admit(matrix)
        for router in self.routing.routers if self.routing else ():
            target.admit_router(router)


class Layers(abc.ABC):
    """A checkpoint of either kind: safetensors or GGUF."""

    family: str
    decoder_layers: int
    layers: int  # with the multi-token predictor's
    _places: dict[int, Places]
    _described_by: str

    def saved_layers(self) -> list[int]:
        """Those that have tensors, and the first that should have but has none."""
        missing = next(layer for layer in itertools.count() if layer not in self._places)
        return sorted(layer for layer in (*self._places, missing) if layer < self.layers)

    def check_layer(self, layer: int) -> int:
        if not 0 <= (layer := integer("layer", layer, -INT_MAX, INT_MAX)) < self.layers:
            others = " or the multi-token predictor's" * (self.layers > self.decoder_layers)
            raise Error(
                f"layer is {layer}; it must be from 0 to {self.layers - 1}, one of "
                f"{self._described_by}'s decoder layers{others}"
            )
        return layer

    @abc.abstractmethod
    def block(
        self, layer: int, shard: Shard, target: Target, quantization: Quantization | None = None
    ) -> StoredBlock:
        """What `shard` holds of it. Its weights are admitted to `target`."""


class Checkpoint(Layers):
    def __init__(self, files: Files, family: str | None) -> None:
        config = Config(files.config, 0, family)
        self.family, self._described_by = config.model_type, files.described_by
        self.decoder_layers = layer_count(config)
        self._files = files
        self._last_quantizer: tuple[list[object], Quantizer] | None = None
        self._places, predictors = by_layer(files, self.decoder_layers)
        stated = [count(key, config.get(key) or 0, 0, INT_MAX) for key in _PREDICTORS_KEYS]
        # transformers saves the config's count of predictor layers, but not their tensors.
        saved = max(self._places, default=0) + 1 - self.decoder_layers
        self.layers = self.decoder_layers + max(predictors, min(max(stated), saved))

    def block(
        self, layer: int, shard: Shard, target: Target, quantization: Quantization | None = None
    ) -> StoredBlock:
        layer = self.check_layer(layer)
        model = Model(self._files.config, layer, self.family)
        tensors = Tensors(self._files, layer, self._places.get(layer, {}))
        block = find_block(tensors)
        check_keys(model)
        refuse_adapter(self._files, layer, block)
        formats = Formats(tensors, self._quantizer(model.config), quantization)
        reader = BankReader(tensors, formats, model, shard, block)
        routing = find_routing(formats, model, block)
        routed = reader.routed()
        shared, gate = _find_shared(reader)
        latent = find_latent(formats, model, block, shard)
        found = StoredBlock(
            tensors,
            model.latent if model.has_callers_latent else model.hidden,
            model.experts,
            routing,
            routed,
            shared,
            gate,
            latent,
            banks=len(model.widths),
            routed_shared=model.routed_shared,
            identity_experts=model.identity_experts,
            averaged=model.averaged,
        )
        found.admit_to(target, gate)
        for module in model.family.callers_modules:
            tensors.skip(re.escape(f"{block}{module}."))
        tensors.refuse_unread(scope_of(block))
        return found

    def _quantizer(self, config: Config) -> Quantizer:
        """Its configs may list every module, so they are read once unless a layer has its own."""
        stated = [config.get(key) for key in QUANTIZATION_KEYS]
        if not self._last_quantizer or self._last_quantizer[0] != stated:
            self._last_quantizer = stated, Quantizer(self._files, config)
        return self._last_quantizer[1]


def _find_shared(reader: BankReader) -> tuple[StoredBank | None, Matrix | None]:
    """The shared expert and its gate."""
    tensors, model, inside = reader.tensors, reader.model, re.escape(reader.block)
    module, gate = reader.shared_pattern(), rf"{inside}shared_expert_gate\."
    if model.has_callers_latent and (latent := model.family.latent):
        tensors.skip(rf"{module}|{inside}(?:{latent.input}|{latent.output})\.")
    elif not reader.shard.has_shared:
        tensors.skip(f"{module}|{gate}")
    elif not model.shared_width:  # transformers saves one of width 0 all the same, and its gate
        tensors.skip_empty(module)
        tensors.skip(gate)
    elif not model.family.shared_gate:
        return reader.shared(), None
    else:
        shared, name = reader.shared(), reader.formats.require(f"{reader.block}shared_expert_gate")
        return shared, reader.formats.dense(name, (1, model.hidden))
    return None, None
