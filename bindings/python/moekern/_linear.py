"""The dense GEMM, for routers and for few tokens."""

from . import _abi
from ._activation import ActivationLike, describe_activation
from ._arrays import Array, ArrayT, dtype_name, empty, extended_view, output_view, view
from ._context import Context, context_for
from ._errors import INT_MAX, Error, integer, real
from ._foreign import takes_dlpack
from ._library import call, sized
from ._weights import matrix, up_matrix


@takes_dlpack
def linear(
    x: ArrayT,
    weight: Array,
    bias: Array | None = None,
    *,
    up: Array | None = None,
    up_bias: Array | None = None,
    activation: ActivationLike | None = None,
    x_scale: Array | None = None,
    weight_scale: Array | None = None,
    up_scale: Array | None = None,
    output_scale: Array | None = None,
    positions: Array | None = None,
    scaled_columns: int | None = None,
    position_period: int = 8192,
    position_scale: float = 0.1,
    settled: bool = False,
    dtype: object = None,
    out: ArrayT | None = None,
    context: Context | None = None,
) -> ArrayT:
    """`x` [T, K] times the transpose of `weight` [N, K], plus `bias`, for any N and K.

    With `up`, `weight` is the gate and `activation` defaults to SwiGLU. Each scale is one float32,
    for e4m3 values; `output_scale` divides. With `positions` [T], the first `scaled_columns`
    outputs (by default all) are multiplied by 1 + position_scale * ln(1 + (position + 1) //
    position_period). `dtype` is float32, bfloat16, float16 or float8_e4m3fn: by default the last
    with an `output_scale`, else that of `x`, or bfloat16 for an e4m3 `x`. `settled` promises that
    no work still to run on the GPU writes the weights, which lets them load early.
    """
    context = context_for("x", x, context)
    device = context._device
    args = sized(
        _abi.LinearArgs,
        input=view("x", x, 2, device),
        matrix=matrix(("weight", "weight_scale", "bias"), weight, weight_scale, bias, device, 2),
        up=up_matrix(up, up_scale, up_bias, device, 2),
        input_scale=extended_view("x_scale", x_scale, 1, device),
        output_scale=extended_view("output_scale", output_scale, 1, device),
    )
    if settled:
        for each in filter(None, (args.matrix, args.up)):
            each.contents.contents = _abi.CONTENTS_SETTLED
    if activation is not None:
        args.activation = describe_activation(activation)
    if positions is not None:
        args.positions = view("positions", positions, 1, device)
        columns = weight.shape[0] if scaled_columns is None else scaled_columns
        args.scaled_columns = integer("scaled_columns", columns, 1, _abi.MAX_WIDTH)
        args.position_period = integer("position_period", position_period, 1, INT_MAX)
        args.position_scale = real("position_scale", position_scale)
    elif scaled_columns is not None:
        raise Error("scaled_columns is given; it needs positions")
    if out is None:
        out = empty(x, (x.shape[0], weight.shape[0]), _output_dtype(dtype, args))
    elif dtype is not None:
        raise Error("dtype is given with out; give at most one of them")
    args.output = output_view("out", out, 2, device)
    call("linear", context._handle, args, device.current_stream())
    return out


def _output_dtype(dtype: object, args: _abi.LinearArgs) -> str | None:
    if dtype is not None:
        return dtype_name("dtype", dtype, "float32", "bfloat16", "float16", "float8_e4m3fn")
    if args.output_scale.dtype != _abi.DTYPE_NONE:
        return "float8_e4m3fn"
    return "bfloat16" if args.input.dtype == _abi.DTYPE_F8_E4M3 else None
