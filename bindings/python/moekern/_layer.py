"""The whole layer in one call."""

import ctypes

from . import _abi
from ._arrays import Array, ArrayT, alias, empty_like, optional_view, output_view, view
from ._context import Context, context_for
from ._devices import Device
from ._errors import Error, integer
from ._library import Owner, call, query_size, sized
from ._routing import GroupRank, Score, recipe
from ._weights import halves, matrix, scale_count
from ._workspace import Workspace, borrow_workspace

_ARGS_SIZE = ctypes.sizeof(_abi.LayerArgs)


class Layer(Owner):
    """SwiGLU experts: `gate_up` [E, 2I, H] with the gate rows first, and `down` [E, H, I].

    The weights are used in place and kept alive. With float8_e4m3fn weights, `gate_up_scale` is
    float32 [E, 2*ceil(I/128), ceil(H/128)] and `down_scale` [E, ceil(H/128), ceil(I/128)].
    With `top_k` the layer can route from logits, by the recipe that `route` describes.
    """

    def __init__(
        self,
        gate_up: Array,
        down: Array,
        gate_up_scale: Array | None = None,
        down_scale: Array | None = None,
        top_k: int | None = None,
        *,
        score: Score = "softmax",
        bias: Array | None = None,
        groups: int = 1,
        top_groups: int = 1,
        renormalize: bool = True,
        scale: float = 1.0,
        group_rank: GroupRank = "top2_sum",
        context: Context | None = None,
    ) -> None:
        context = context_for("gate_up", gate_up, context)
        device = context._device
        bank = _bank(gate_up, down, gate_up_scale, down_scale, device)
        options = sized(_abi.LayerOptions, banks=ctypes.pointer(ctypes.pointer(bank)), bank_count=1)
        rule = (groups, top_groups, renormalize, scale, group_rank)
        if top_k is not None:
            options.routing = ctypes.pointer(recipe(device, top_k, score, bias, *rule))
        elif bias is not None or (score, *rule) != ("softmax", 1, 1, True, 1.0, "top2_sum"):
            raise Error("top_k is None; it must be given with the other routing options")
        memory = [alias(array) for array in (gate_up, down, gate_up_scale, down_scale, bias)]
        super().__init__("layer", device, context._handle, options, memory=memory)
        self._context = context
        self._top_k = top_k
        self._captured: set[object] = set()  # workspaces that graphs of this layer point into
        self._last_scratch: tuple[object, int] = (None, 0)

    @property
    def context(self) -> Context:
        return self._context

    def scratch_size(self, tokens: int, top_k: int | None = None) -> int:
        """Bytes of `Workspace` that suffice for up to `tokens` tokens of `top_k` ids each."""
        limits = sized(
            _abi.BatchLimits,
            tokens=integer("tokens", tokens, 0, _abi.MAX_TOKENS),
            top_k=integer("top_k", self._top_k if top_k is None else top_k, 1, _abi.MAX_TOP_K),
        )
        return query_size("layer_scratch_size", self._handle, limits)

    def __call__(
        self,
        x: ArrayT,
        *,
        logits: Array | None = None,
        ids: Array | None = None,
        weights: Array | None = None,
        out: ArrayT | None = None,
        workspace: Workspace | None = None,
    ) -> ArrayT:
        """Runs `x` [T, H] with either `logits` [T, E], or `ids` and float32 `weights` [T, k].

        An id outside [0, E) adds nothing. `out` may be `x` itself.
        """
        if (ids is None) == (logits is None) or (ids is None) != (weights is None):
            raise Error("give either logits, or ids with weights")
        if logits is not None and self._top_k is None:
            raise Error("logits are given; they need a Layer that was created with top_k")
        device = self._device
        source = view("x", x, 2, device)
        if out is None:
            out = empty_like(x)
        args = _abi.LayerArgs(
            _ARGS_SIZE,
            source,
            output_view("out", out, 2, device),
            optional_view("logits", logits, 2, device),
            optional_view("ids", ids, 2, device),
            optional_view("weights", weights, 2, device),
        )
        stream = device.current_stream()
        if workspace is None:
            size = self._recent_scratch_size(x.shape[0], None if ids is None else ids.shape[1])
            workspace = borrow_workspace(self._context, stream, size, self._captured)
        elif not isinstance(workspace, Workspace):
            raise Error(f"workspace is a {type(workspace).__name__}; it must be a Workspace")
        elif device.is_capturing():
            self._captured.add(workspace)
        call("layer_run", self._handle, workspace._handle, args, stream)
        return out

    def _recent_scratch_size(self, tokens: int, top_k: int | None) -> int:
        batch, size = self._last_scratch
        if batch != (tokens, top_k):
            size = self.scratch_size(tokens, top_k)
            self._last_scratch = ((tokens, top_k), size)
        return size


def _bank(
    gate_up: Array,
    down: Array,
    gate_up_scale: Array | None,
    down_scale: Array | None,
    device: Device,
) -> _abi.Bank:
    values = halves("gate_up", gate_up, device)
    scales = (None, None)
    if gate_up_scale is not None:
        experts, width, hidden = values[0].shape
        expected = [experts, 2 * scale_count(width), scale_count(hidden)]
        if view("gate_up_scale", gate_up_scale, 3, device).shape[:3] != expected:
            raise Error(
                f"gate_up_scale has shape {list(gate_up_scale.shape)}; it must be {expected}, "
                "with gate and up in blocks of their own, as from quantize_weights(fused=True)"
            )
        scales = halves("gate_up_scale", gate_up_scale, device)
    return sized(
        _abi.Bank,
        gate=ctypes.pointer(matrix("gate_up", values[0], "gate_up_scale", scales[0], device)),
        up=ctypes.pointer(matrix("gate_up", values[1], "gate_up_scale", scales[1], device)),
        down=ctypes.pointer(matrix("down", down, "down_scale", down_scale, device)),
    )
