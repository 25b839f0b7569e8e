"""What integer matrices of any width share: their groups, and what their configs must say."""

from collections.abc import Sequence

import torch

from .._errors import Error
from ._matrices import GROUP_MULTIPLE, WHOLE, Part
from ._quantizer import Scheme
from ._stored import Prepare, Stored
from ._tensors import INDEX_DTYPES


def read_scales(
    stored: Stored,
    scheme: Scheme,
    scales: str,
    order: str,
    dtypes: Sequence[torch.dtype],
    prepare: Prepare,
) -> Part:
    """`scales` and `order` are the tensors' names. The groups must be in order."""
    name = stored.require(scales)
    group = _group_size(stored, scheme, name)
    found = None
    if order_name := stored.find(order):
        found = stored.tensors.read(order_name, INDEX_DTYPES, [stored.shape[-1:]])
    said_reordered = scheme["reordered"] and group < stored.shape[-1]
    form = "reordered groups, as desc_act or actorder make them"
    if found is not None and not stored.tensors.has_values:
        if said_reordered:
            raise stored.not_run(stored.require(order), form)
    elif found is not None and not (order == "weight_g_idx" and (found == -1).all()):  # unset
        if not (found == torch.arange(stored.shape[-1]) // group).all():
            raise stored.not_run(stored.require(order), form)
    elif said_reordered:
        values = stored.tensors.prefix + stored.name
        raise Error(f"{scheme.facts['reordered']}, but no {order} gives the order of {values}")
    return stored.part(name, dtypes, (1, group), prepare)


def check_stated_shape(stored: Stored) -> None:
    if name := stored.find("weight_shape"):
        found = stored.tensors.read(name, INDEX_DTYPES, [(len(stored.shape),)])
        wanted = list(stored.counts((1, 1)))
        if stored.tensors.has_values and (sides := found.tolist()) != wanted:
            raise Error(f"{stored.tensors.prefix}{name} is {sides}; by config.json it is {wanted}")


def check_stated(stored: Stored, fact: str, meaning: object, form: str) -> None:
    """Any module's config will do, since targets need not be the names that were saved."""
    if (stated := stored.quantizer.stated(fact)) and meaning not in stated:
        name = stored.tensors.prefix + stored.name
        raise Error(f"{next(iter(stated.values()))}, but {name} is stored as {form}")


def _group_size(stored: Stored, scheme: Scheme, name: str) -> int:
    """The scales' shape does not settle it, since the last group may be short."""
    inputs, (rows, groups) = stored.shape[-1], stored.found_counts(name)
    stated = sorted(stored.quantizer.stated("group_size"))
    fitting = [size for size in stated if -(-inputs // size) == groups]
    if groups == 1 and (fitting or not stated):
        return WHOLE
    if scheme["group_size"] in fitting:
        fitting = [scheme["group_size"]]
    if len(fitting) != 1 or rows != stored.shape[-2]:
        raise Error(
            f"{stored.tensors.prefix}{name} has shape {list(stored.tensors.shape(name))}; for "
            f"{stored.shape[-2]} outputs and {inputs} inputs it must fit one group_size of the "
            f"config's, which are {[-1 if size == WHOLE else size for size in stated]}"
        )
    if fitting[0] % GROUP_MULTIPLE:
        raise stored.not_run(name, f"groups of {fitting[0]}, no multiple of {GROUP_MULTIPLE}")
    return int(fitting[0])
