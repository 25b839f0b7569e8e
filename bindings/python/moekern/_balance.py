"""The load balancer, which turns routing's counters into replica tables."""

import sys
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._arrays import is_foreign, is_tensor, optional_view, shape_of, view
from ._devices import CPU
from ._errors import Error, choice, integer, real
from ._foreign import from_dlpack
from ._library import call, sized

_POLICIES = {"eplb": _abi.BALANCE_EPLB, "refined": _abi.BALANCE_REFINED}


def rebalance(
    load: Any,
    slots: int,
    groups: int,
    nodes: int,
    gpus: int,
    *,
    policy: Literal["eplb", "refined"] = "eplb",
    previous: Any = None,
    slack: float = 0.0,
    width: int | None = None,
) -> tuple[Any, Any, Any]:
    """Places experts, and replicas of the busy ones, in `slots` slots over `gpus` GPUs.

    `load` is [layers, experts] or [experts]: an array, a tensor or lists. If `nodes` divides
    `groups`, each group of experts stays on one node. The hottest GPU of policy "refined" never
    carries more than that of "eplb". Given the `previous` slot_to_expert, few experts move, and
    the hottest GPU carries at most 1 + `slack` times what it otherwise would.

    Gives int64 slot_to_expert [layers, slots], expert_to_slots [layers, experts, width] padded
    with -1, and replicas [layers, experts]: tensors on its device if `load` is one, else arrays.
    `width` is by default the largest replica count; slots - experts + 1 always suffices.
    """
    loads = _on_host("load", load, "float32")
    *leading, experts = shape_of("load", loads, 1, 2)
    layers = integer("the layer count", (leading or [1])[0], 0, _abi.MAX_BALANCED_LAYERS)
    integer("the expert count", experts, 1, _abi.MAX_EXPERTS)
    slots = integer("slots", slots, experts, _abi.MAX_EXPERTS)
    room = slots - experts + 1 if width is None else integer("width", width, 1, _abi.MAX_EXPERTS)
    present = None if previous is None else _on_host("previous", previous, "int64")
    if present is not None and present.shape != (*leading, slots):
        raise Error(f"previous has shape {list(present.shape)}; it must be {[*leading, slots]}")

    # Layer by layer, since only one then needs a table with room for the worst case.
    table = np.empty((experts, room), np.int64)
    args = sized(
        _abi.RebalanceArgs,
        groups=integer("groups", groups, 1, _abi.MAX_EXPERTS),
        nodes=integer("nodes", nodes, 1, _abi.MAX_EXPERTS),
        gpus=integer("gpus", gpus, 1, _abi.MAX_EXPERTS),
        replica_slots=view("expert_to_slots", table, 2, CPU),
        slack=real("slack", slack),
        policy=choice("policy", policy, _POLICIES),
    )
    slot_to_expert = np.empty((*leading, slots), np.int64)
    replicas = np.empty((*leading, experts), np.int64)
    listed = np.empty((layers, slots), np.int64)  # each layer's table without its padding
    for layer, at in enumerate(np.ndindex(*leading)):
        args.load = view("load", loads[at], 1, CPU)
        args.slot_experts = view("slot_to_expert", slot_to_expert[at], 1, CPU)
        args.replica_counts = view("replicas", replicas[at], 1, CPU)
        args.previous = optional_view("previous", None if present is None else present[at], 1, CPU)
        try:
            call("rebalance", args)
        except Error as error:
            raise Error(f"in layer {layer}, {error}", error.status) from None
        listed[layer] = table[table >= 0]

    used = np.arange(width or replicas.max(initial=1)) < replicas[..., None]
    expert_to_slots = np.full(used.shape, -1, np.int64)
    expert_to_slots[used] = listed.ravel()
    return _like(load, slot_to_expert), _like(load, expert_to_slots), _like(load, replicas)


def _on_host(name: str, value: Any, dtype: str) -> NDArray[Any]:
    try:
        if is_foreign(value):
            value = from_dlpack(value)
        elif is_tensor(value):
            value = value.detach().cpu()
            value = (value.float() if value.is_floating_point() else value).numpy()
        with np.errstate(over="ignore"):  # the library refuses what becomes infinite
            return np.asarray(value).astype(dtype, order="C", casting="same_kind")
    except (TypeError, ValueError, NotImplementedError) as reason:
        raise Error(f"{name} must be an array of numbers that suit {dtype} ({reason})") from None


def _like(load: Any, array: NDArray[np.int64]) -> Any:
    return sys.modules["torch"].from_numpy(array).to(load.device) if is_tensor(load) else array
