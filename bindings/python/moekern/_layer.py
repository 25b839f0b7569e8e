"""The whole layer in one call."""

import ctypes
import functools
import struct
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Unpack

import numpy as np

from . import _abi
from ._arrays import (
    Array,
    ArrayT,
    ForeignArrayError,
    empty_rows,
    is_tensor,
    optional_view,
    output_bytes,
    output_view,
    view,
    view_bytes,
)
from ._bank import Bank, GateUp, GateUpWeights, describe_bank
from ._blocks import Blocks
from ._buffers import DeviceArray
from ._context import Context, context_for
from ._devices import NOWHERE, is_traced
from ._errors import Error, choice, integer
from ._exchange import Exchange, checked_exchange
from ._foreign import call_with_views, takes_dlpack
from ._graphs import capturing
from ._library import Owner, call, launcher, query_size, sized
from ._norm import Latent, Norm, describe_latent
from ._packed import Packed
from ._repeats import Repeat, never, repeat_of
from ._routing import Recipe, describe_routing, describe_tokens
from ._weights import Quantization, Weights, matrix
from ._workspace import Workspace, run_in_workspace

# A call's arguments are joined as bytes, in their struct's order, which is the fastest way.
_ZEROS = bytes(_abi.LayerArgs())
_STRUCT_SIZE = bytes(ctypes.c_size_t(len(_ZEROS)))
_NO_LOGITS = bytes(_abi.Tensor())
_unpack_args = _abi.LayerArgs.from_buffer_copy
# Reads the input's rows, and the columns of the ids or else 0.
_TOKENS_AT = _abi.LayerArgs.input.offset + _abi.Tensor.shape.offset
_TOP_K_AFTER = _abi.LayerArgs.ids.offset - _abi.LayerArgs.input.offset
_batch_of = struct.Struct(f"{_TOKENS_AT}xN{_TOP_K_AFTER}xN").unpack_from
_INPUTS = (
    *("logits", "ids", "weights", "router_input", "x_scale"),
    *("keys", "token_types", "token_ids"),
    *("masked_scores", "chosen_ids", "chosen_weights"),
)
_WEIGHTINGS = {"output": _abi.WEIGHTING_OUTPUT, "input": _abi.WEIGHTING_INPUT}


class Layer(Owner):
    """SwiGLU experts: `gate_up` [E, 2I, H] with the gate rows first, and `down` [E, H, I].

    `Bank` describes these, their scales, `quantization` and `first_channel`. For other experts,
    give a Bank or a list of banks in their place. Ids count the banks' experts in turn, and then
    the `identity_experts`, which return their input.
    `expert_map` (int32) turns the ids of the routing or the caller into those.

    With `top_k` the layer can route from logits, by the recipe that `route` describes, and with
    `router` [E, K] it can compute them too; `router_settled` is `linear`'s `settled`. With
    `needs_router_input` that router does not read `x`, so a call that runs it must bring its input.
    `weighting="input"` puts a route's weight on the expert's input. Every token also goes through
    the one expert of `shared`, with the weight 1 or sigmoid(x . `shared_gate`). `latent` puts
    projections around the routed experts.

    With `ranks`, the banks are one rank's equal share, and every call needs an `exchange`. Ids then
    count the banks of rank 0, those of rank 1 and so on, before the identity experts.

    All arrays are used in place and kept alive, so their values may change between calls.
    """

    _keeps_arrays = True
    _only_checks = False

    @takes_dlpack
    def __init__(
        self,
        gate_up: GateUpWeights | Bank | Sequence[Bank],
        down: Weights | None = None,
        gate_up_scale: GateUp | None = None,
        down_scale: Array | None = None,
        top_k: int | None = None,
        *,
        quantization: Quantization = "groups",
        first_channel: int = 0,
        router: Array | None = None,
        router_bias: Array | None = None,
        router_settled: bool = False,
        needs_router_input: bool = False,
        shared: Bank | None = None,
        shared_gate: Array | None = None,
        expert_map: Array | None = None,
        identity_experts: int = 0,
        weighting: Literal["output", "input"] = "output",
        ranks: int = 1,
        latent: Latent | None = None,
        context: Context | None = None,
        **recipe: Unpack[Recipe],
    ) -> None:
        banks = _banks(gate_up, down, gate_up_scale, down_scale, quantization, first_channel)
        context = context_for("gate_up", _first_array(banks[0].gate_up), context)
        device = NOWHERE if self._only_checks else context._device
        described = [describe_bank(bank, device) for bank in banks]
        options = sized(
            _abi.LayerOptions,
            banks=(ctypes.POINTER(_abi.Bank) * len(banks))(*described),
            bank_count=len(banks),
            shared_gate=optional_view("shared_gate", shared_gate, 1, device),
            expert_map=optional_view("expert_map", expert_map, 1, device),
            identity_experts=integer("identity_experts", identity_experts, 0, _abi.MAX_EXPERTS),
            weighting=choice("weighting", weighting, _WEIGHTINGS),
            ranks=integer("ranks", ranks, 1, _abi.MAX_EXCHANGE_RANKS),
        )
        if unknown := recipe.keys() - Recipe.__optional_keys__:
            raise TypeError(f"Layer() got an unexpected keyword argument {min(unknown)!r}")
        if top_k is not None:
            options.routing = describe_routing(device, top_k, **recipe)
        elif any(value is not None for value in (router, *recipe.values())):
            raise Error("top_k is None; it must be given with the other routing options")
        if router is not None or router_bias is not None:
            names = ("router", "a scale", "router_bias")
            options.router = matrix(names, router, None, router_bias, device, rank=2)
            if router_settled:
                options.router.contents.contents = _abi.CONTENTS_SETTLED
        self._experts: int = options.ranks * sum(_experts_and_hidden(bank)[0] for bank in banks)
        self._hidden = _experts_and_hidden(banks[0])[1]
        if latent is not None:
            options.latent = describe_latent(latent, device)
            self._hidden = latent.input.shape[1]
        if shared is not None:
            if not isinstance(shared, Bank):
                raise Error(f"shared has type {type(shared).__name__}; it must be a Bank")
            options.shared = describe_bank(shared, device)
            banks.append(shared)
        if self._only_checks:
            call("layer_check", context._handle, options)
            return
        load = recipe.pop("load", None)
        read = [banks, router, router_bias, shared_gate, expert_map, latent, *recipe.values()]
        super().__init__("layer", device, context._handle, options)
        self._arrays = _kept(read) if self._keeps_arrays else []
        self._load = next(iter(_kept([load])), None)
        self._streams = {device.current_stream()}  # that the arrays' allocator knows of
        self._has_router = router is not None
        self._needs_router_input = needs_router_input
        self._context = context
        self._top_k = top_k
        self._launch = launcher("layer_run", self._handle)
        self._last_scratch: tuple[object, int] = (None, 0)
        self._repeat: Repeat = never
        self._missed: object = None  # the last batch that `_repeat` did not know

    @staticmethod
    def check(*arguments: Any, **options: Any) -> None:
        """Raises the Error that `Layer` would, as far as shapes, dtypes and options decide it.

        It reads no values, so the arrays may be on any device: on torch's "meta" too, which needs
        a `context`.
        """
        _Check(*arguments, **options)

    @property
    def context(self) -> Context:
        return self._context

    @property
    def experts(self) -> int:
        """Those of the banks on all ranks, without identity experts."""
        return self._experts

    @property
    def hidden(self) -> int:
        return self._hidden

    @property
    def top_k(self) -> int | None:
        return self._top_k

    def scratch_size(
        self, tokens: int, top_k: int | None = None, exchange: Exchange | None = None
    ) -> int:
        """Bytes of `Workspace` that suffice for up to `tokens` tokens of `top_k` ids each."""
        limits = sized(_abi.BatchLimits, tokens=integer("tokens", tokens, 0, _abi.MAX_TOKENS))
        if exchange is not None:
            limits.exchange = checked_exchange("exchange", exchange)._handle
        if exchange is None or top_k is not None:
            top_k = self._top_k if top_k is None else top_k
            limits.top_k = integer("top_k", top_k, 1, _abi.MAX_TOP_K)
        return query_size("layer_scratch_size", self._handle, limits)

    def __call__(
        self,
        x: ArrayT,
        *,
        logits: Array | None = None,
        ids: Array | None = None,
        weights: Array | None = None,
        router_input: Array | None = None,
        x_scale: Array | None = None,
        keys: Array | None = None,
        token_types: Array | None = None,
        token_ids: Array | None = None,
        masked_scores: Array | None = None,
        chosen_ids: Array | None = None,
        chosen_weights: Array | None = None,
        out: ArrayT | None = None,
        workspace: Workspace | None = None,
        exchange: Exchange | None = None,
    ) -> ArrayT:
        """Runs `x` [T, H] with `logits` [T, E], or `ids` and float32 `weights` [T, k], or else
        the layer's router, which reads `router_input` if that differs from `x`.

        An id that names no expert adds nothing. `out` may be `x` itself. `x` may be float32
        whatever the weights are, and so is then the result. An e4m3 `x` comes with `x_scale`
        [T, ceil(H/128)] or [T, 1], unless the banks have an `input_scale`; it gives
        bfloat16, unless `out` has another dtype. `route` describes `keys`, `token_types`,
        `token_ids` and `masked_scores`. `chosen_ids` and `chosen_weights` [T, k] receive what
        `route` would give. With an `exchange` the call is a step of it, which a rank with no tokens
        must make too.
        """
        inputs = (logits, ids, weights, router_input, x_scale, keys, token_types, token_ids,
                  masked_scores, chosen_ids, chosen_weights)  # fmt: skip
        if is_traced():
            from . import _compiled

            traced: ArrayT = _compiled.layer(self, x, inputs, out, workspace, exchange)
            return traced
        return self._run(x, inputs, out, workspace, exchange)

    @takes_dlpack
    def plan(self, x: Array, *, out: Array | None = None, **arrays: Array) -> str:
        """The kernels that a call with these arrays would run, in order, as text for people."""
        if unknown := arrays.keys() - _INPUTS:
            raise TypeError(f"plan() got an unexpected keyword argument {min(unknown)!r}")
        args, _ = self._describe(x, [arrays.get(name) for name in _INPUTS], out)
        answer = sized(_abi.Plan)
        call("layer_plan", self._handle, _as_struct(args), answer)
        return str(answer.kernels.decode())

    def _describe(
        self, x: ArrayT, inputs: Sequence[Any], out: ArrayT | None
    ) -> tuple[_abi.LayerArgs | bytes, ArrayT]:
        """The call's arguments, which stay bytes unless it has rare ones, and its output."""
        (logits, ids, weights, router_input, x_scale, keys, token_types, token_ids,
         masked_scores, chosen_ids, chosen_weights) = inputs  # fmt: skip
        by_token = not (keys is token_types is token_ids is masked_scores is None)
        is_usual = router_input is x_scale is chosen_ids is chosen_weights is None and not by_token
        if is_usual and (repeated := self._repeat(x, out, logits, ids, weights)):
            return repeated
        device, given_out = self._device, out
        source = view_bytes("x", x, 2, device)
        if out is None:
            out, output = empty_rows(x, source, device)
        else:
            output = output_bytes("out", out, 2, device)
        if logits is not None and ids is None and weights is None:
            if self._top_k is None:
                raise Error("logits are given; they need a Layer that was created with top_k")
            routes = view_bytes("logits", logits, 2, device)
        elif logits is None and ids is not None and weights is not None:
            routes = _NO_LOGITS + view_bytes("ids", ids, 2, device)
            routes += view_bytes("weights", weights, 2, device)
        elif not (logits is ids is weights is None and self._has_router):
            raise Error(
                "give either logits, or ids with weights, or neither to a Layer with a router"
            )
        elif self._needs_router_input and router_input is None:
            raise Error("router_input is None; it must be given, since this router does not read x")
        else:
            routes = b""
        joined = b"".join((_STRUCT_SIZE, source, output, routes, _ZEROS))
        if is_usual:
            if (batch := _batch_of(joined)) == self._missed:  # so batches that vary pay nothing
                self._repeat = repeat_of(joined, out, device, x, given_out, logits, ids, weights)
                self._missed = None
            else:
                self._missed = batch
            return joined, out
        args = _unpack_args(joined)
        if router_input is not None:
            args.router_input = view("router_input", router_input, 2, device)
        if x_scale is not None:
            args.input_scales = view("x_scale", x_scale, 2, device)
        if by_token:
            args.token_routing = describe_tokens(
                device, keys, token_types, token_ids, masked_scores, 0
            )
        if chosen_ids is not None:
            args.chosen_ids = output_view("chosen_ids", chosen_ids, 2, device)
        if chosen_weights is not None:
            args.chosen_weights = output_view("chosen_weights", chosen_weights, 2, device)
        return args, out

    def _run(
        self,
        x: ArrayT,
        inputs: Sequence[Any],
        out: ArrayT | None,
        workspace: Workspace | None,
        exchange: Exchange | None,
    ) -> ArrayT:
        """The eager call. `inputs` are the other arrays of `__call__`, in its order."""
        try:
            args, out = self._describe(x, inputs, out)
        except ForeignArrayError:
            result: ArrayT = call_with_views(self._run, x, inputs, out, workspace, exchange)
            return result
        device = self._device
        stream = device.current_stream()
        graph = capturing(stream)
        run, batch = self._launch, _batch_of(args)
        if exchange is not None:
            args = _as_struct(args)
            args.exchange = checked_exchange("exchange", exchange)._handle
            run = functools.partial(exchange._step, "layer_run", self._handle)
            batch += (exchange._handle.opaque,)  # handles are never reused
            if graph is not None:
                graph.kept.add(exchange)
        if graph is None and stream not in self._streams:
            device.record_stream([*self._arrays, self._load])
            self._streams.add(stream)
        wanted: Workspace | int
        if workspace is None:
            last_batch, wanted = self._last_scratch
            if batch != last_batch:
                wanted = self.scratch_size(batch[0], batch[1] or None, exchange)
                self._last_scratch = batch, wanted
        elif isinstance(workspace, Workspace):
            wanted = workspace
        else:
            raise Error(f"workspace has type {type(workspace).__name__}; it must be a Workspace")
        run_in_workspace(run, args, wanted, self._context, stream, graph)
        return out


class BorrowingLayer(Layer):
    """It keeps no array alive, so its caller must know them to be so at each call."""

    _keeps_arrays = False


class _Check(Layer):
    _only_checks = True


def _as_struct(args: _abi.LayerArgs | bytes) -> _abi.LayerArgs:
    return _unpack_args(args) if isinstance(args, bytes) else args


def _kept(values: Iterable[Any]) -> list[Any]:
    """What keeps the memory of the arrays among `values` alive, nested ones too.

    Tensors become parameters, which torch.compile's CUDA graphs use where they lie.
    """
    found = []
    for value in values:
        if isinstance(value, tuple | list):
            found += _kept(value)
        elif isinstance(value, Bank | Blocks | Norm | Latent):
            found += _kept(vars(value).values())
        elif isinstance(value, Packed):
            found += _kept([value._data, value._global_scales])
        elif is_tensor(value):
            found.append(sys.modules["torch"].nn.Parameter(value.detach(), requires_grad=False))
        elif isinstance(value, np.ndarray | DeviceArray):
            found.append(value)
    return found


def _experts_and_hidden(bank: Bank) -> tuple[int, int]:
    experts, hidden, _ = (1, *bank.down.shape)[-3:]
    return experts, hidden


def _first_array(weights: object) -> object:
    first = weights[0] if isinstance(weights, tuple) and weights else weights
    if isinstance(first, Blocks):
        return first._values
    return first._data if isinstance(first, Packed) else first


def _banks(
    gate_up: Any,
    down: Weights | None,
    gate_up_scale: GateUp | None,
    down_scale: Array | None,
    quantization: Quantization,
    first_channel: int,
) -> list[Bank]:
    banks = list(gate_up) if isinstance(gate_up, Sequence) else [gate_up]
    if not (banks and all(isinstance(bank, Bank) for bank in banks)):
        if down is None:
            raise Error("down is None; it must be given, unless gate_up is one or more Banks")
        return [
            Bank(
                gate_up,
                down,
                gate_up_scale,
                down_scale,
                quantization=quantization,
                first_channel=first_channel,
            )
        ]
    if not (down is gate_up_scale is down_scale is None):
        raise Error("down or a scale is given beside a Bank; it belongs in the Bank")
    if quantization != "groups" or first_channel != 0:
        raise Error("quantization or first_channel is given beside a Bank; it belongs in the Bank")
    return banks
