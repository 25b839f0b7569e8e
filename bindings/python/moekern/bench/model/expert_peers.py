"""The plain layer's peers, on a real block's routed experts: no router, and no shared expert."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from ..._activation import Activation
from ..._blocks import GGUF_BLOCKS
from ...checkpoint._dequantize import dequantized
from .. import rotation
from ..contest import Entry
from ..gguf_weights import GgufMatrix
from ..grid import GGUF_FORMATS, Shape
from ..library import Library
from ..reference import Expected, route
from ..runner import PEER_SLACK, Peer, check_room
from ..workload import Call, Matrix, Weights
from .block import Block, Routed
from .work import expert_hidden, format_of, matrices

_CHECKED_ROWS = 2


class ExpertPeer:
    """Raises if the peer does not cover the experts. With `converts`, they may become bf16."""

    def __init__(self, block: Block, name: str, peer: Peer, converts: bool) -> None:
        self._peer, shape = peer, _shape(block)
        if not peer.covers(shape):
            if not converts:
                raise LookupError(f"it is not set up for {shape.format} weights")
            shape = replace(shape, format="bf16")
        weights = (
            _bf16_weights(block, shape) if shape.format == "bf16" else _gguf_weights(block, shape)
        )
        size = shape.experts * weights.shape.expert_bytes
        copies = rotation.make_copies(weights, block.copies_of(size) * size)
        self._library = Library(weights, block.layers[0].context, copies)
        self.name = f"{name}, experts only"
        self.description = f"{peer.description}, in {shape.format}"
        self.description += f" with {peer.precision} activations" * bool(peer.precision)

    def entries(self, routed: Routed) -> Iterator[Callable[[], Entry]]:
        library = self._library
        own = [replace(b, x=b.x.bfloat16(), out=b.out.bfloat16()) for b in routed.batches]
        batches = replace(routed, batches=own).turns(len(library.copies))
        routes = route(library.weights, torch.cat([batch.logits for batch in own]))
        expected = Expected([library.weights], own, routes, _CHECKED_ROWS)
        expected = expected.loosened(PEER_SLACK, self._peer.precision)

        def entry(variant: str, set_up: Callable[[], Call]) -> Entry:
            call = set_up()
            return Entry(self.name, [partial(call, b) for b in batches], batches, expected, variant)

        prepared = self._peer.prepare(library, batches)
        variants = {"": lambda: prepared} if callable(prepared) else prepared or {}
        return (partial(entry, *each) for each in variants.items())


def _shape(block: Block) -> Shape:
    """With the name of its format among the peers, if it has one."""
    stored, options = block.stored, block.routing.options
    bank, first = stored.routed[0], matrices(stored.routed[0], 0)
    is_plain = len(stored.routed) == 1 and not (stored.identity_experts or stored.latent)
    is_swiglu = len(bank.ups) == 2 and bank.activation == Activation() and not bank.norm
    if not (is_plain and is_swiglu) or any("bias" in matrix.parts for matrix in first):
        raise LookupError("it runs only plain SwiGLU experts")
    form = "+".join(dict.fromkeys(map(format_of, first)))
    if all(matrix.encoding in GGUF_BLOCKS for matrix in first):
        types = first[0].encoding, first[-1].encoding
        form = next((name for name, pair in GGUF_FORMATS.items() if pair == types), form)
    elif form != "bf16":
        form = f"stored {form}"  # which the peers take only in layouts of their own
    return Shape("", expert_hidden(stored), bank.width, len(bank.down), options["top_k"], form)


def _bf16_weights(block: Block, shape: Shape) -> Weights:
    # Peers may keep a second form.
    check_room("its weights", 2.5 * shape.experts * shape.expert_bytes, block.device)
    empty = partial(torch.empty, dtype=torch.bfloat16, device=block.device)
    first = empty(shape.experts, 2 * shape.width, shape.hidden)
    down = empty(shape.experts, shape.hidden, shape.width)
    for expert in range(shape.experts):
        views = *first[expert].chunk(2), down[expert]
        for view, matrix in zip(views, matrices(block.stored.routed[0], expert), strict=True):
            view.copy_(dequantized(matrix))
    both = [Matrix(v, None, {"values": v}, shape.form.block, n) for v, n in ((first, 2), (down, 1))]
    return Weights(shape, both[0], both[1], None)


def _gguf_weights(block: Block, shape: Shape) -> Weights:
    bank, both = block.stored.routed[0], []
    for roles in (bank.ups, [bank.down]):
        parts = [torch.stack([m.parts["values"].data.flatten(1) for m in role]) for role in roles]
        first = roles[0][0]
        stored, cell = {"encoding": first.encoding}, first.parts["values"].cell
        both.append(GgufMatrix(torch.stack(parts), None, stored, cell, len(roles)))
    return Weights(shape, both[0], both[1], None)
