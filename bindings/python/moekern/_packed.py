"""Packed weights: from a checkpoint's arrays into the form that kernels take."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

from . import _abi
from ._arrays import (
    Array,
    alias,
    check_same_kind,
    device_of,
    dtype_name,
    empty,
    library_of,
    optional_view,
    output_view,
    shape_of,
    view,
)
from ._blocks import ENCODINGS as BLOCK_ENCODINGS
from ._blocks import Blocks, weights_in
from ._buffers import DeviceArray
from ._context import Context, context_for
from ._devices import NOWHERE, Device
from ._errors import Error, choice, integer
from ._foreign import takes_dlpack
from ._library import call, query_size, sized

Encoding = _abi.PackedEncodingName

_ENCODINGS = _abi.PACKED_ENCODING_BY_NAME
OUTPUTS_LAST = ("gptq", "gptq_v2", "awq")
_INPUT_DTYPES = {None: _abi.DTYPE_NONE, "float8_e4m3fn": _abi.DTYPE_F8_E4M3}
_STORED = ("values", "scales", "zero_points")
_WORD = 8  # values in 32 bits
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_GPTQ_OFFSET = 0x11111111  # was taken from whole words of zero points, with borrows
_MX_BLOCK_BYTES = 16
_SECTOR_BYTES = 32  # a GPU reads memory in these


@dataclasses.dataclass(frozen=True)
class _Format:
    """All that experts must share to be one matrix."""

    encoding: Encoding
    outputs: int
    inputs: int
    group_size: int
    first_col: int
    has_global_scales: bool
    input_dtype: str | None
    stored: tuple[tuple[str, int, int, int], ...]  # each array's name, dtype and one expert's shape


class Packed:
    """Weights, with any scales, from `pack`. They live in memory only."""

    def __init__(self, form: _Format, data: Any, global_scales: Any, single: bool) -> None:
        self._format = form
        self._data = data
        self._global_scales = global_scales
        self._single = single

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights: [E, N, K], or [N, K] if the arrays left E out."""
        return (len(self._data), self._format.outputs, self._format.inputs)[self._single :]

    @property
    def encoding(self) -> Encoding:
        return self._format.encoding

    @property
    def input_dtype(self) -> str | None:
        """The activations that it is packed for: "float8_e4m3fn", or None for 16-bit ones."""
        return self._format.input_dtype

    @property
    def nbytes(self) -> int:
        return int(self._data.nbytes)

    @property
    def data(self) -> Any:
        """Its memory, uint8 [E, bytes]. A row holds all of an expert but its global scale."""
        return alias(self._data)

    @property
    def global_scales(self) -> Any:
        """NVFP4's float32 [E], or None."""
        return alias(self._global_scales)

    @takes_dlpack
    def with_data(self, data: Array, global_scales: Array | None = None) -> "Packed":
        """Any number of experts of this shape and format, in the caller's memory.

        The arrays are like `.data` and `.global_scales`, and are used in place.
        """
        experts, width = _checked_shape("data", data, "uint8", 2)
        own_width = self._data.shape[1]
        if width != own_width and self.encoding != "lossless":  # whose rows may have room to spare
            raise Error(f"data has shape {[experts, width]}; its rows must have {own_width} bytes")
        if self._format.has_global_scales:
            if (shape := _checked_shape("global_scales", global_scales, "float32", 1)) != (
                experts,
            ):
                raise Error(f"global_scales has shape {list(shape)}; it must be [{experts}]")
        elif global_scales is not None:
            raise Error("global_scales is given; it must not be, as this Packed has none")
        return Packed(self._format, alias(data), alias(global_scales), single=False)

    def __getitem__(self, experts: slice) -> "Packed":
        """A view of a run of experts."""
        if not (isinstance(experts, slice) and experts.step in (None, 1)):
            raise Error(f"the index is {experts!r}; it must be a slice with no step")
        scales = self._global_scales
        return self.with_data(self._data[experts], None if scales is None else scales[experts])

    @staticmethod
    def stack(parts: Sequence["Packed"]) -> "Packed":
        """A copy of the experts of all `parts`, in turn."""
        if not (isinstance(parts, Sequence) and parts):
            raise Error(f"parts is {parts!r}; it must be a list of one or more Packed")
        for index, part in enumerate(parts):
            if not isinstance(part, Packed):
                raise Error(f"parts[{index}] has type {type(part).__name__}; it must be a Packed")
            for (key, found), wanted in zip(part._traits(), parts[0]._traits(), strict=True):
                if found != wanted[1]:
                    raise Error(f"parts[{index}] has {key} {found}; parts[0] has {wanted[1]}")
        first = parts[0]
        join = library_of("parts", first._data).concatenate
        # Lossless parts differ in the length of their rows. What follows a row is never read.
        width = max(part._data.shape[1] for part in parts)
        data = empty(first._data, (sum(len(part._data) for part in parts), width))
        start, global_scales = 0, None
        for part in parts:
            experts, used = part._data.shape
            data[start : start + experts, :used] = part._data
            start += experts
        if first._format.has_global_scales:
            global_scales = join([part._global_scales for part in parts])
        return Packed(first._format, data, global_scales, single=False)

    def __repr__(self) -> str:
        inputs = f", for {self.input_dtype}" if self.input_dtype else ""
        return f"Packed({self.encoding}, {list(self.shape)}{inputs})"

    def __reduce__(self) -> NoReturn:
        raise Error("a Packed cannot be copied or pickled; keep the checkpoint, and pack again")

    def _traits(self) -> list[tuple[str, object]]:
        place = f"{type(self._data).__name__} on {device_of('parts', self._data).name}"
        return [*vars(self._format).items(), ("its memory in a", place)]

    def _describe(self, name: str, device: Device) -> _abi.Matrix:
        form, experts = self._format, len(self._data)
        return sized(
            _abi.Matrix,
            encoding=_ENCODINGS[form.encoding],
            block_cols=form.group_size,
            first_col=form.first_col,
            input_dtype=_INPUT_DTYPES[form.input_dtype],
            packed=view(name, self._data, 2, device),
            global_scales=optional_view(name, self._global_scales, 1, device),
            **{
                key: _abi.Tensor(None, dtype, 3, (experts, rows, columns))
                for key, dtype, rows, columns in form.stored
            },
        )


@takes_dlpack
def pack(
    values: Array,
    scales: Array | None = None,
    encoding: Encoding | None = None,
    *,
    zero_points: Array | None = None,
    global_scales: Array | None = None,
    group_size: int | None = None,
    first_col: int = 0,
    rows: slice | None = None,
    input_dtype: object = None,
    out: Packed | None = None,
    context: Context | None = None,
) -> Packed:
    """Copies weights, as a checkpoint has them, into a packed form that calls take.

    For N outputs, K inputs and G groups, the shapes after E (which one expert may leave out) are:

        encoding        values                      scales                zero_points
        lossless        bfloat16 [N, K]
        mxfp4           [N, K/2] or [N, K/32, 16]   e8m0 or uint8 [N, G]
        nvfp4           [N, K/2]                    e4m3 [N, G]
        int4            32-bit [N, K/8]             16-bit [N, G]         [N/8, G]
        gptq, gptq_v2   32-bit [K/8, N]             16-bit [G, N]         [G, N/8]
        awq             32-bit [K, N/8]             16-bit [G, N]         [G, N/8]
        int8, gguf_*    as for Blocks

    `global_scales`, float32 [E], multiply nvfp4 weights. The integer encodings have groups of
    `group_size` inputs (by default 128), and a shard may start at `first_col` within its first.
    `rows` picks among the N outputs, such as a half or every other row of a fused gate and up.

    With `input_dtype="float8_e4m3fn"`, mxfp4 and the integer encodings are packed for e4m3
    activations, and take no others. A Bank's `quantization` then acts as it does on fp8 weights.

    `out`, of the same shape and format, is overwritten and returned. Its layers and their graphs
    then run the new weights. Tensors on torch's "meta" device, with a `context`, give a result that
    has no memory, for `Layer.check` and `Packed.with_data`.

    int8 and GGUF weights also run where they lie, as `Blocks`. Packed, they take more memory and
    are faster on a GPU. gguf_q2_k cannot be packed.

    Lossless weights take about 12 bits each, and give the bits of the plain ones. Their size
    depends on their values, so packing them waits for the stream.
    """
    context = context_for("values", values, context)
    device = NOWHERE if device_of("values", values) is NOWHERE else context._device
    code = choice("encoding", encoding, _ENCODINGS)
    assert encoding is not None
    input_name = checked_input_dtype(input_dtype)
    lossless = encoding == "lossless"
    if encoding in BLOCK_ENCODINGS:
        blocks = Blocks(values, encoding, scales, group_size=group_size)
        rank, group_size = len(blocks.shape), blocks._group_size or None
    else:
        rank = len(shape_of(*(("values", values) if lossless else ("scales", scales)), 2, 3))
    given = zip(_STORED, (_joined_blocks(values, encoding, rank), scales, zero_points), strict=True)
    arrays = {name: alias(array) for name, array in given if _is_given(name, array, rank, device)}
    if rank == 2:
        arrays = {name: array[None] for name, array in arrays.items()}
    if rows is not None:
        arrays = _select_outputs(arrays, encoding, rows)
    tensors = {name: view(name, array, 3, device) for name, array in arrays.items()}
    experts = len(arrays["values"])
    if global_scales is not None:
        if encoding != "nvfp4":
            raise Error(f"global_scales is given; only nvfp4 has them, and this is {encoding}")
        global_scales = _copied_global_scales(global_scales, arrays["values"], device)
    matrix = sized(
        _abi.Matrix,
        encoding=code,
        block_cols=0
        if group_size is None
        else integer("group_size", group_size, 1, _abi.MAX_WIDTH),
        first_col=integer("first_col", first_col, 0, _abi.MAX_WIDTH),
        input_dtype=_INPUT_DTYPES[input_name],
        **tensors,
    )
    size = query_size("pack_size", context._handle, matrix)
    if lossless and device is not NOWHERE:
        size = _measured_size(matrix, arrays["values"], context)
    form = _Format(
        encoding,
        *_sides(arrays["values"], encoding),
        group_size=matrix.block_cols,
        first_col=matrix.first_col,
        has_global_scales=global_scales is not None,
        input_dtype=input_name,
        stored=tuple((name, t.dtype, t.shape[1], t.shape[2]) for name, t in tensors.items()),
    )
    if out is None:
        spare = -size % _SECTOR_BYTES if lossless else 0
        data = empty(arrays["values"], (experts, size + spare), "uint8")
        out = Packed(form, data, global_scales, single=rank == 2)
        if device is NOWHERE:
            return out
    elif device is NOWHERE:
        raise Error("values is on meta; it must have memory, as out is given")
    else:
        _check_destination(out, form, experts, size, global_scales, device)
    matrix.packed = output_view("out", out._data, 2, device)
    call("pack", context._handle, matrix, device.current_stream())
    if out._global_scales is not global_scales:
        out._global_scales[...] = global_scales
    return out


def checked_input_dtype(dtype: object) -> str | None:
    return None if dtype is None else dtype_name("input_dtype", dtype, "float8_e4m3fn")


def _check_destination(
    out: Any, form: _Format, experts: int, size: int, global_scales: Any, device: Device
) -> None:
    if not isinstance(out, Packed):
        raise Error(f"out has type {type(out).__name__}; it must be a Packed")
    for key, wanted in vars(form).items():
        if (found := getattr(out._format, key)) != wanted:
            raise Error(f"out has {key} {found}; these weights have {wanted}")
    count, width = out._data.shape
    if count != experts:
        raise Error(f"out has {count} experts; it must have {experts}, as values has")
    if width < size:
        raise Error(f"out has rows of {width} bytes; these weights need {size}")
    if global_scales is not None:
        output_view("out.global_scales", out._global_scales, 1, device)
        check_same_kind("out.global_scales", out._global_scales, "global_scales", global_scales)


def _checked_shape(name: str, array: Any, dtype: str, rank: int) -> tuple[int, ...]:
    shape = tuple(shape_of(name, array, rank))
    dtype_name(f"the dtype of {name}", array.dtype, dtype)
    return shape


def _measured_size(matrix: _abi.Matrix, values: Any, context: Context) -> int:
    """That of the expert that needs the most."""
    device, sizes = context._device, empty(values, (len(values),), "int64")
    described = view("sizes", sizes, 1, device)
    call("pack_measure", context._handle, matrix, described, device.current_stream())
    return int((sizes.numpy() if isinstance(sizes, DeviceArray) else sizes).max())


def _is_given(name: str, array: Any, rank: int, device: Device) -> bool:
    if array is not None:
        view(name, array, rank, device)
    return array is not None


def _joined_blocks(values: Any, encoding: Encoding, rank: int) -> Any:
    device_of("values", values)
    if encoding == "mxfp4" and values.ndim == rank + 1 and values.shape[-1] == _MX_BLOCK_BYTES:
        return values.reshape(*values.shape[:-2], values.shape[-2] * _MX_BLOCK_BYTES)
    return values


def _copied_global_scales(scales: Any, values: Any, device: Device) -> Any:
    """A copy, since a fused tensor's are every other value, and since all else is copied too."""
    experts, shape = len(values), shape_of("global_scales", scales, 0, 1)
    if (shape or (1,)) != (experts,):
        raise Error(f"global_scales has shape {list(shape)}; it must be [{experts}]")
    if view("global_scales", scales.reshape(experts)[:1], 1, device).dtype != _abi.DTYPE_F32:
        raise Error(f"global_scales has dtype {scales.dtype}; it must be float32")
    return _dense(alias(scales).reshape(experts))


def _sides(values: Any, encoding: Encoding) -> tuple[int, int]:
    """N and K."""
    _, rows, columns = values.shape
    if encoding == "lossless" or encoding in BLOCK_ENCODINGS:
        return rows, weights_in(columns, encoding)
    if encoding == "awq":
        return columns * _WORD, rows
    if encoding in OUTPUTS_LAST:
        return columns, rows * _WORD
    return rows, columns * 2 * values.dtype.itemsize


def _select_outputs(arrays: dict[str, Any], encoding: Encoding, rows: slice) -> dict[str, Any]:
    outputs = _sides(arrays["values"], encoding)[0]
    picked = _checked_rows(rows, outputs)
    axis = 2 if encoding in OUTPUTS_LAST else 1
    selected = {}
    for name, array in arrays.items():
        in_words = name == "zero_points" or (name == "values" and encoding == "awq")
        # The library sees only what is picked, which may fit where the whole does not.
        if array.shape[axis] * (_WORD if in_words else 1) != outputs:
            raise Error(f"{name} has shape {list(array.shape)}; values has {outputs} outputs")
        last = array.swapaxes(axis, 2)
        if in_words:
            last = _select_nibbles(name, last, picked, encoding)
        else:
            last = last[:, :, picked.start : picked.stop : picked.step]
        part = last.swapaxes(axis, 2)
        selected[name] = _dense(part) if in_words or (axis == 2 and picked.step > 1) else part
    return selected


def _checked_rows(rows: Any, outputs: int) -> range:
    rule = f"it must be a forward slice that picks a multiple of {_abi.WIDTH_MULTIPLE} outputs"
    try:
        picked = range(*rows.indices(outputs))
    except (AttributeError, TypeError, ValueError):
        raise Error(f"rows is {rows!r}; {rule}") from None
    if not picked or picked.step < 0 or len(picked) % _abi.WIDTH_MULTIPLE:
        raise Error(f"rows is {rows!r}, of {outputs}; {rule}")
    return picked


def _select_nibbles(name: str, words: Any, picked: range, encoding: Encoding) -> Any:
    """Words of the `picked` four-bit values along the last axis."""
    if not str(words.dtype).endswith("int32"):
        raise Error(f"{name} has dtype {words.dtype}; it must be int32 or uint32")
    int32 = library_of(name, words).int32
    words = words.view(int32)
    count = len(picked) // _WORD
    if picked.step == 1 and picked.start % _WORD == 0:
        return words[:, :, picked.start // _WORD :][:, :, :count]
    order = _AWQ_ORDER if encoding == "awq" else tuple(range(_WORD))
    offset = _GPTQ_OFFSET if encoding == "gptq" else 0
    words, result = words + offset, 0
    for place, output in enumerate(order):  # each place is filled from one place of the source
        word, within = divmod(picked[output], _WORD)
        source = words[:, :, word :: picked.step][:, :, :count]
        result |= (source >> 4 * order.index(within) & 0xF) << 4 * place
    return result - offset


def _dense(array: Any) -> Any:
    copy = empty(array, array.shape)
    copy[...] = array
    return copy
