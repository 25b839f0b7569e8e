"""A checkpoint's router, and the tensors that routing takes beside it."""

import torch
from torch import Tensor

from .. import _abi
from .._errors import Error
from .._families import Arguments, modal_ranges
from ._formats import Formats
from ._model import Model
from ._stored import beside
from ._tensors import INDEX_DTYPES, PLAIN_DTYPES, Tensors

_ROUTERS = ("gate", "router", "router.layer", "router.proj", "router.classifier")
_SELECTION_BIASES = (
    "gate.e_score_correction_bias",
    "router.e_score_correction_bias",
    "e_score_correction_bias",
    "moe_statics.e_score_correction_bias",
    "gate.moe_statics.e_score_correction_bias",
)


def find_router(formats: Formats, block: str) -> str:
    return formats.require(*(block + name for name in _ROUTERS))


def read_routing(formats: Formats, model: Model, block: str) -> Arguments:
    """Keywords of Layer. Their tensors are on the host, and may be views of the files."""
    tensors, family, banks = formats.tensors, model.family, len(model.widths)
    count = banks * model.experts + model.identity_experts
    found = model.recipe | {"needs_router_input": family.router_scale or bool(model.latent)}
    router = find_router(formats, block)
    if tensors.dtype(router) not in (*PLAIN_DTYPES, torch.float64):  # reading refuses the last
        raise formats.quantizer.not_run(tensors.prefix + router, "a quantised router")
    if family.modal_widths:
        shapes = [(model.hidden, model.experts)]
        each = [tensors.read(name, shapes=shapes).T for name in (router, f"{router}_1")]
        found |= {"router": torch.cat(each), "type_ranges": modal_ranges(model.experts)}
    else:
        found["router"] = tensors.read(router, shapes=[(count, model.hidden)])
    if family.biased:
        found["router_bias"] = tensors.read(f"{block}router.bias", shapes=[(count,)])
    else:  # a LongCat may have one, which some of its readers add and others do not
        tensors.skip_zeros(beside(router, "bias"))
    if family.router_scale:
        tensors.skip_names([f"{block}router.scale"])
    if family.expert_scales:
        found["expert_scales"] = _vector(tensors, f"{block}router.per_expert_scale", banks, count)
    table, has_table = f"{block}gate.tid2eid", model.has_token_table
    if has_table or (has_table is None and tensors.find(table)):
        found["token_table"] = _token_table(tensors, table, model)
    elif family.selection_bias:
        # In other families, that name would be the bias of the logits.
        names = (*_SELECTION_BIASES, *(["gate.bias"] if family.token_table else []))
        found["bias"] = _vector(tensors, tensors.require(*(block + n for n in names)), banks, count)
    return found


def _token_table(tensors: Tensors, name: str, model: Model) -> Tensor:
    usual = model.family.defaults["vocab_size"]
    vocabulary = model.config.size(("vocab_size",), usual, _abi.MAX_VOCABULARY)
    table = tensors.read(name, INDEX_DTYPES, [(vocabulary, model.routing["top_k"])])
    if len(wild := table[(table < 0) | (table >= model.experts)]):
        found = f"{tensors.prefix}{name} holds {wild[0].item()}"
        raise Error(f"{found}; by config.json there are {model.experts} experts")
    return table


def _vector(tensors: Tensors, name: str, banks: int, count: int) -> Tensor:
    return tensors.read(name, shapes=[(count,), (banks, count // banks)]).flatten().float()
