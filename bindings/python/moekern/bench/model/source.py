"""Finds the block to time, and refuses what cannot run before any weights are downloaded."""

import json
import os
import re
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import torch

from ..._context import Context
from ..._errors import Error, Status
from ...checkpoint._blocks import DenseLayerError
from ...checkpoint._checkpoint import Checkpoint, Layers, StoredBlock
from ...checkpoint._files import Files
from ...checkpoint._gguf_checkpoint import GgufCheckpoint
from ...checkpoint._gguf_files import GgufFiles, is_gguf
from ...checkpoint._headers import Headers
from ...checkpoint._shards import Shard
from ...checkpoint._target import Target

WHOLE = Shard((0, 1), (0, 1), exchanged=False)


class Found(NamedTuple):
    family: str
    layer: int
    block: StoredBlock


class Source:
    """The checkpoint of --model, for a context."""

    def __init__(self, arguments: Namespace, context: Context) -> None:
        self._arguments, self.context = arguments, context
        self.name: str = arguments.model
        self.config_path: Path | None = None  # a GGUF file has none
        is_path = self.name.startswith(("/", ".", "~")) or self.name.count("/") > 1
        if is_path and not os.path.lexists(os.path.expanduser(self.name)):
            raise Error(f"there is no file or folder {self.name}")

    def target(self, input_dtype: str | None = None) -> Target:
        """It copies, so that each layer has weights of its own."""
        dtype = getattr(torch, self._arguments.dtype) if self._arguments.dtype else None
        option = "--dtype bfloat16 or float16"
        return Target(
            None, dtype, self.context, False, input_dtype, maps=False, dtype_option=option
        )

    def find(self) -> Found:
        """From headers alone."""
        checkpoint = self._open(Headers)
        if (asked := self._arguments.layer) is not None:
            return self._found(checkpoint, asked, self.target())
        count = checkpoint.decoder_layers
        saved = [n for n in checkpoint.saved_layers() if n < count]
        refusals = []
        for layer in sorted(saved, key=lambda n: abs(n - count // 2)):
            try:
                return self._found(checkpoint, layer, self.target())
            except DenseLayerError:
                continue
            except Error as refusal:  # a folder may hold only some of the layers
                refusals.append(refusal)
                if refusal.status == Status.UNSUPPORTED:
                    break
        raise refusals[0] if refusals else self._dense()

    def read(self, layer: int, target: Target) -> StoredBlock:
        """From the hub this downloads the files that hold the layer."""
        return self._found(self._open(Files), layer, target).block

    def _open(self, kind: type[Files]) -> Layers:
        revision, family = self._arguments.revision, self._arguments.family
        if is_gguf(self.name):
            if not any("exps" in name for name in GgufFiles(self.name, revision).entries):
                raise self._dense()
            return GgufCheckpoint(self.name, revision, family)
        files = kind(self.name, revision)
        self.config_path = files.config_path
        try:
            return Checkpoint(files, family)
        except Error as refusal:
            names_experts = re.search("expert|moe", json.dumps(files.config), re.IGNORECASE)
            if refusal.status == Status.UNSUPPORTED and not (family or names_experts):
                raise self._dense() from refusal
            raise

    def _found(self, checkpoint: Layers, layer: int, target: Target) -> Found:
        block = checkpoint.block(layer, WHOLE, target)
        if not block.routing:
            raise Error(
                f"{checkpoint.family}'s router is its caller's, so there is no whole block to "
                "time; give its sizes to --shape",
                Status.UNSUPPORTED,
            )
        return Found(checkpoint.family, layer, block)

    def _dense(self) -> Error:
        return Error(
            f"{self.name} is a dense model: it has no experts, and so no MoE block to time. "
            "A small MoE model is ibm-granite/granite-3.1-1b-a400m-instruct"
        )
