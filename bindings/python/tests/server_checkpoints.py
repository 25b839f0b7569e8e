"""Random checkpoints of one layer's experts, under each format's names, for servers to load."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from moekern._check.matrices import Random, random_matrix
from moekern._formats import ALL_FORMATS, Format

# Those of docs/numerics.md. With static scales, the reference's input is quantised too.
BF16_BOUND, FP8_BOUND, STATIC_BOUND = 0.0045, 0.047, 0.032
INPUT_SCALE = 0.0625  # clips no input of gate, up or down


@dataclass(frozen=True)
class Scheme:
    form: Format
    config: dict | None  # the "quantization_config" of config.json
    names: Callable  # a matrix's arrays by name, from the arguments of `pack`
    method: str  # vLLM's
    quantization: str | None = None  # if the config does not name it


def compressed(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"0": group}}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16, "ignore": []}


def fp8(scheme="dynamic", **keys):
    return {"quant_method": "fp8", "activation_scheme": scheme, **keys}


def gptq(bits=4, group_size=128, sym=True):
    keys = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": False}
    return {"quant_method": "gptq", **keys}


def plain(values):
    return {"weight": values}


def scaled(name="weight_scale", values_name="weight"):
    return lambda values, scales: {values_name: values, name: scales}


def per_tensor(values, scales):
    return {"weight": values, "weight_scale": scales.reshape(())}


def static(values, scales):
    """The values come last, since vLLM's layerwise reload counts gate's and up's scale twice."""
    scalars = {"input_scale": torch.tensor(INPUT_SCALE), "weight_scale": scales.reshape(())}
    return scalars | {"weight": values}


def modelopt_nvfp4(values, scales, global_scales):
    scalars = {"weight_scale_2": global_scales, "input_scale": torch.tensor(1.0)}
    return {"weight": values, "weight_scale": scales, **scalars}


def compressed_nvfp4(values, scales, global_scales):
    scalars = {"weight_global_scale": 1 / global_scales, "input_global_scale": torch.tensor(1.0)}
    return {"weight_packed": values, "weight_scale": scales, **scalars}


def compressed_int4(values, scales, zero_points=None):
    shape = torch.tensor([len(values), 8 * values.shape[1]])
    arrays = {"weight_packed": values, "weight_scale": scales, "weight_shape": shape}
    return arrays if zero_points is None else arrays | {"weight_zero_point": zero_points}


def gptq_or_awq(values, scales, zero_points=None):
    if zero_points is None:
        zero_points = torch.full((len(scales), scales.shape[1] // 8), 0x77777777, dtype=torch.int32)
    return {"qweight": values, "scales": scales, "qzeros": zero_points}


def integers(name, zero_points, group=128):
    return replace(ALL_FORMATS[name], block=(1, group), zero_points=zero_points)


def _numbers(bits, kind, strategy, **keys):
    return {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True} | keys


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
_CT_FP8, _CT_INT4 = "CompressedTensorsW8A8Fp8MoEMethod", "CompressedTensorsWNA16MoEMethod"
_MXFP4 = _numbers(4, "float", "group", group_size=32, scale_dtype="torch.uint8")
_NVFP4 = _numbers(4, "float", "tensor_group", group_size=16)
_INT4 = _numbers(4, "int", "group", group_size=128)
_F = ALL_FORMATS

SCHEMES = {
    "bf16": Scheme(_F["bf16"], None, plain, "UnquantizedFusedMoEMethod"),
    "f16": Scheme(_F["f16"], None, plain, "UnquantizedFusedMoEMethod"),
    "fp8": Scheme(
        _F["fp8"], fp8(weight_block_size=[128, 128]), scaled("weight_scale_inv"), "Fp8MoEMethod"
    ),
    "fp8-tensor": Scheme(_F["fp8-tensor"], fp8(), per_tensor, "Fp8MoEMethod"),
    "fp8-static": Scheme(_F["fp8-tensor"], fp8("static"), static, "Fp8MoEMethod"),
    "fp8-modelopt": Scheme(_F["fp8-tensor"], modelopt("FP8"), static, "ModelOptFp8MoEMethod"),
    "fp8-compressed-channel": Scheme(
        _F["fp8-channel"],
        compressed(
            "float-quantized",
            _numbers(8, "float", "channel"),
            _numbers(8, "float", "token", dynamic=True),
        ),
        scaled(),
        _CT_FP8,
    ),
    "fp8-compressed-block": Scheme(
        _F["fp8"],
        compressed(
            "float-quantized",
            _numbers(8, "float", "block", block_structure=[128, 128]),
            _numbers(8, "float", "group", group_size=128, dynamic=True),
        ),
        scaled(),
        _CT_FP8,
    ),
    "mxfp4": Scheme(_F["mxfp4"], fp8(store_dtype="mxfp4"), scaled(), "Mxfp4MoEMethod"),
    "mxfp4-compressed": Scheme(
        _F["mxfp4"],
        compressed("mxfp4-pack-quantized", _MXFP4),
        scaled(values_name="weight_packed"),
        "PackedMxfp4MoEMethod",
    ),
    "mxfp4-compressed-a4": Scheme(
        _F["mxfp4"],
        compressed("mxfp4-pack-quantized", _MXFP4, _MXFP4 | {"dynamic": True}),
        scaled(values_name="weight_packed"),
        "CompressedTensorsW4A4Mxfp4MoEMethod",
    ),
    "nvfp4": Scheme(
        _F["nvfp4"], modelopt("NVFP4"), modelopt_nvfp4, "ModelOptNvFp4FusedMoE", "modelopt_fp4"
    ),
    "nvfp4-compressed": Scheme(
        _F["nvfp4"],
        compressed("nvfp4-pack-quantized", _NVFP4),
        compressed_nvfp4,
        "CompressedTensorsW4A4Nvfp4MoEMethod",
    ),
    "int4": Scheme(
        integers("int4", False), compressed("pack-quantized", _INT4), compressed_int4, _CT_INT4
    ),
    "int4-zero-points": Scheme(
        integers("int4", True),
        compressed("pack-quantized", _INT4 | {"symmetric": False}),
        compressed_int4,
        _CT_INT4,
    ),
    "gptq": Scheme(integers("gptq", False), gptq(), gptq_or_awq, "AutoGPTQMoEMethod"),
    "gptq-channel": Scheme(
        integers("gptq", False, 1 << 16), gptq(group_size=-1), gptq_or_awq, "AutoGPTQMoEMethod"
    ),
    "gptq-wna16": Scheme(
        integers("gptq", True), gptq(sym=False), gptq_or_awq, "MoeWNA16Method", "moe_wna16"
    ),
    "awq": Scheme(integers("awq", True), AWQ, gptq_or_awq, "AutoAWQMoEMethod"),
}


class _Random(Random):
    for_checks = False  # so gate and up differ in their global scales, and zero points are optional


def _tensor(array):
    array = np.array(array, order="C")
    if array.dtype.name in ("bfloat16", "float8_e4m3fn", "float8_e8m0fnu"):
        words = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return words.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def relative_error(found, exact):
    return float((found.cpu().double() - exact).norm() / exact.norm())


class Checkpoint:
    """`tensors` as a file has them, and the `exact` weights and `biases` that they stand for."""

    def __init__(self, scheme, experts=8, hidden=256, width=128, seed=0, gated=True, bias=False):
        self.scheme = SCHEMES[scheme] if isinstance(scheme, str) else scheme
        self.experts, self.hidden, self.width = experts, hidden, width
        form, random = self.scheme.form, _Random(seed)
        self.dtype = getattr(torch, form.activations)
        self.bound = FP8_BOUND if form.bits == 8 else BF16_BOUND
        if self.scheme.names is static:
            self.bound = STATIC_BOUND
        self.tensors, self.exact, self.biases = {}, {}, {}
        for name in ("gate_proj", "up_proj", "down_proj")[not gated :]:
            sides = (hidden, width) if name == "down_proj" else (width, hidden)
            matrix = random_matrix(form, (experts, *sides), random)
            self.exact[name] = torch.from_numpy(matrix.dequantize(slice(None), "float64"))
            if bias:
                self.biases[name] = _tensor(random.normal(1, (experts, sides[0]), "bfloat16"))
            stored = {k: v for k, v in matrix.stored.items() if isinstance(v, np.ndarray)}
            for expert in range(experts):
                arrays = self.scheme.names(**{k: _tensor(v[expert]) for k, v in stored.items()})
                arrays |= {"bias": self.biases[name][expert]} if bias else {}
                self.tensors |= {f"{expert}.{name}.{key}": value for key, value in arrays.items()}

    def reference(self, x, weights, ids, activation=None, weighs_input=False):
        """In float64. `activation` takes gate and up side by side."""
        x, weights, ids = x.cpu().double(), weights.cpu().double(), ids.cpu()
        if self.scheme.names is static:
            x = (x / INPUT_SCALE).clamp(-448, 448).to(torch.float8_e4m3fn).double() * INPUT_SCALE
        result = torch.zeros_like(x)
        for expert in range(self.experts):
            tokens, routes = torch.where(ids == expert)
            factors = weights[tokens, routes, None]
            rows = x[tokens] * factors if weighs_input else x[tokens]
            first = [self._project(name, expert, rows) for name in list(self.exact)[:-1]]
            if activation is None:
                rows = torch.nn.functional.silu(first[0]) * first[1]
            else:
                rows = activation(torch.cat(first, dim=1))
            rows = self._project("down_proj", expert, rows)
            result.index_add_(0, tokens, rows if weighs_input else rows * factors)
        return result

    def _project(self, name, expert, rows):
        products = rows @ self.exact[name][expert].T
        return products + self.biases[name][expert] if self.biases else products
