"""A checkpoint's router, and the tensors that routing takes beside it."""

import torch
from torch import Tensor

from .. import _abi
from .. import _recipes as recipes
from ._formats import Formats
from ._model import Model
from ._tensors import INDEX_DTYPES, PLAIN_DTYPES, Tensors

_ROUTERS = ("gate", "router", "router.layer", "router.proj", "router.classifier")
_SELECTION_BIASES = (
    "gate.e_score_correction_bias",
    "router.e_score_correction_bias",
    "e_score_correction_bias",
    "moe_statics.e_score_correction_bias",
    "gate.moe_statics.e_score_correction_bias",
    "gate.bias",
)


def read_routing(formats: Formats, model: Model, block: str) -> recipes.Arguments:
    """Keywords of Layer. Their tensors are on the host, and may be views of the files."""
    tensors, family, banks = formats.tensors, model.family, len(model.widths)
    count = banks * model.experts + model.identity_experts
    found: recipes.Arguments = {"top_k": model.top_k} | model.recipe
    router = formats.require(*(block + name for name in _ROUTERS))
    if tensors.dtype(router) not in PLAIN_DTYPES:
        raise formats.quantizer.not_run(tensors.prefix + router, "a quantised router")
    if family.modal_widths:
        shapes = [(model.hidden, model.experts)]
        each = [tensors.read(name, shapes=shapes).T for name in (router, f"{router}_1")]
        found |= {"router": torch.cat(each)} | recipes.ernie_modalities(model.experts)
    else:
        found["router"] = tensors.read(router, shapes=[(count, model.hidden)])
    if family.biased:
        found["router_bias"] = tensors.read(f"{block}router.bias", shapes=[(count,)])
    if family.expert_scales:
        found["expert_scales"] = _vector(tensors, f"{block}router.per_expert_scale", banks, count)
    if family.selection_bias:
        tables = [f"{block}gate.tid2eid"] if family.token_table else []
        name = tensors.require(*(block + name for name in _SELECTION_BIASES), *tables)
        if name in tables:
            vocabulary = model.config.size(
                ("vocab_size",), family.defaults["vocab_size"], _abi.MAX_VOCABULARY
            )
            shapes = [(vocabulary, model.top_k)]
            found["token_table"] = tensors.read(name, INDEX_DTYPES, shapes)
        else:
            found["bias"] = _vector(tensors, name, banks, count)
    return found


def _vector(tensors: Tensors, name: str, banks: int, count: int) -> Tensor:
    return tensors.read(name, shapes=[(count,), (banks, count // banks)]).flatten().float()
