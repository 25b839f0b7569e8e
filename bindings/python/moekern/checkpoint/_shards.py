"""One rank's share of a layer. The outputs of all ranks sum to the whole layer's."""

from collections.abc import Sequence

from .._errors import INT_MAX, Error, integer


class Shard:
    def __init__(self, expert_parallel: object, tensor_parallel: object) -> None:
        self._expert_rank, self._expert_ranks = _rank("expert_parallel", expert_parallel)
        self._tensor_rank, self._tensor_ranks = _rank("tensor_parallel", tensor_parallel)
        self.has_shared = self._expert_rank == 0
        self.has_identity = self._expert_rank == self._tensor_rank == 0

    def experts(self, count: int) -> range:
        rank, ranks = self._expert_rank, self._expert_ranks
        if ranks > count:
            raise Error(f"expert_parallel has {ranks} ranks; there are only {count} experts")
        return range(count * rank // ranks, count * (rank + 1) // ranks)

    def channels(self, width: int, unit: int) -> range:
        """Whole units, as equally many as can be."""
        rank, ranks, units = self._tensor_rank, self._tensor_ranks, -(-width // unit)
        if ranks > units:
            raise Error(
                f"tensor_parallel has {ranks} ranks; each must get at least {unit} channels of an "
                f"expert width of {width}"
            )
        return range(width)[units * rank // ranks * unit : units * (rank + 1) // ranks * unit]

    def expert_map(self, banks: int, count: int, identity_experts: int) -> list[int] | None:
        """This rank's id for each of the router's, or None if it has them all."""
        routed = banks * count
        held = [first + e for first in range(0, routed, count) for e in self.experts(count)]
        if self.has_identity:
            held += range(routed, routed + identity_experts)
        if len(held) == routed + identity_experts:
            return None
        local = {expert: index for index, expert in enumerate(held)}
        return [local.get(expert, -1) for expert in range(routed + identity_experts)]


def _rank(name: str, pair: object) -> tuple[int, int]:
    if not (isinstance(pair, Sequence) and len(pair) == 2):
        raise Error(f"{name} is {pair!r}; it must be a pair (rank, ranks)")
    ranks = integer(f"the number of ranks of {name}", pair[1], 1, INT_MAX)
    return integer(f"the rank of {name}", pair[0], 0, ranks - 1), ranks
