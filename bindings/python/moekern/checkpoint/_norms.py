"""A block's RMS norms, and the projections around its routed experts."""

import dataclasses

from torch import Tensor

from .._families import NormRule
from .._norm import Latent, Norm
from ._formats import Formats
from ._matrices import Matrix
from ._model import Model
from ._shards import Shard
from ._target import Target
from ._tensors import Tensors


@dataclasses.dataclass(frozen=True)
class StoredNorm:
    rule: NormRule
    name: str
    weights: Tensor  # a view of the file; if each expert has its own, those of this rank's
    epsilon: float


@dataclasses.dataclass(frozen=True)
class StoredLatent:
    hidden: int  # of the routed experts
    input: Matrix
    output: Matrix
    input_norm: StoredNorm | None
    output_norm: StoredNorm | None


def find_norm(
    rule: NormRule | None, tensors: Tensors, model: Model, block: str, shard: Shard, width: int
) -> StoredNorm | None:
    if rule is None or (rule.flag_key and not model.config.get(rule.flag_key)):
        return None
    name = tensors.require(*(block + name for name in rule.names))
    if rule.for_each_expert:
        held = shard.experts(model.experts)
        weights = tensors.read(name, shapes=[(model.experts, width)])[held.start : held.stop]
    else:
        weights = tensors.read(name, shapes=[(width,)])
    return StoredNorm(rule, name, weights, model.config.positive(rule.epsilon_key))


def find_latent(formats: Formats, model: Model, block: str, shard: Shard) -> StoredLatent | None:
    tensors, modules, width = formats.tensors, model.family.latent, model.latent
    if not (modules and width) or modules.callers:
        return None
    before, after = (
        find_norm(rule, tensors, model, block, shard, width)
        for rule in (modules.input_norm, modules.output_norm)
    )
    if after:
        shard.check_whole(tensors.prefix + after.name, is_of_sum=True)
    into = formats.dense(formats.require(block + modules.input), (width, model.hidden))
    out_of = formats.dense(formats.require(block + modules.output), (model.hidden, width))
    return StoredLatent(width, into, out_of, before, after)


def read_norm(stored: StoredNorm | None, target: Target) -> Norm | None:
    if stored is None:
        return None
    [weights] = target.stacked([stored.weights.float() + stored.rule.offset])
    return Norm(weights, epsilon=stored.epsilon, weights_first=stored.rule.weights_first)


def read_latent(stored: StoredLatent, target: Target) -> Latent:
    into, out_of = (
        target.stacked([target.plain(matrix).parts["values"].data])[0]
        for matrix in (stored.input, stored.output)
    )
    before, after = (read_norm(norm, target) for norm in (stored.input_norm, stored.output_norm))
    return Latent(into, out_of, before, after)
