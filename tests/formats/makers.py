"""Checkpoints that each format's makers quantise, pack and dequantise with their own code.

A maker takes the weights of Linear modules by name. It gives its quantization_config, the tensors
that it would save, and the weights that it takes those for.
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from packages import module

INPUT_SCALE = 3 / 128


def linear(weight):
    result = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    result.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    return result


def each_module(weights, config, quantize):
    tensors, exact = {}, {}
    for name, weight in weights.items():
        saved, exact[name] = quantize(weight)
        tensors |= {f"{name}.{key}": tensor for key, tensor in saved.items()}
    return config, tensors, exact


def compressed_tensors(weights, preset, ignore=(), **changes):
    """A tree of modules goes the way that a model does. `changes` are to the weights' scheme."""
    quantization = module("compressed_tensors.quantization")
    model = torch.nn.Module()
    for name, weight in weights.items():
        parent = model
        for step in name.split(".")[:-1]:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        parent.add_module(name.rpartition(".")[2], linear(weight))
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups={"0": scheme}, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    for each in model.modules():
        if hasattr(each, "weight_scale"):
            _calibrate(each, scheme.weights)
    compressor = module("compressed_tensors").ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text("{}")
        compressor.update_config(folder)
        saved = json.loads(path.read_text())["quantization_config"]
    compressor.decompress_model(model)
    return saved, tensors, {name: model.get_submodule(name).weight.data for name in weights}


def _calibrate(each, arguments):
    utils = module("compressed_tensors.quantization.utils")
    weight, global_scale = each.weight.data, None
    rows, columns = torch.atleast_2d(each.weight_scale).shape
    cells = weight.reshape(rows, len(weight) // rows, columns, -1)
    if hasattr(each, "weight_global_scale"):
        global_scale = utils.generate_gparam(weight.min().float(), weight.max().float())
        each.weight_global_scale.data.copy_(global_scale)
    found = utils.calculate_qparams(cells.amin((1, 3)), cells.amax((1, 3)), arguments, global_scale)
    for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
        if hasattr(each, name):
            getattr(each, name).data.copy_(values.reshape(getattr(each, name).shape))
    for name, value in (("input_scale", INPUT_SCALE), ("input_global_scale", 500)):
        if hasattr(each, name):
            getattr(each, name).data.fill_(value)


def modelopt(weights, algorithm):
    """Its exporter needs a calibrated model, so the names and shapes are restated from there."""
    kinds = module("modelopt.torch.quantization.qtensor")

    def nvfp4(weight):
        packed, scale, second = kinds.NVFP4QTensor.quantize(weight, 16)
        scales = {"scale": scale, "double_scale": second, "block_sizes": {-1: 16}}
        saved = {"weight_scale": scale, "weight_scale_2": second, "input_scale": torch.ones(())}
        return packed, saved, scales

    def mxfp4(weight):
        packed, scale = kinds.MXFP4QTensor.quantize(weight, 32)
        saved = {"weight_scale": scale.reshape(len(weight), -1)}
        return packed, saved, {"scale": scale, "block_sizes": {-1: 32}}

    def mxfp8(weight):
        packed, scale = kinds.MXFP8QTensor.quantize(weight)
        return packed, {"weight_scale": scale}, {"scale": scale}

    def fp8(weight):
        blocks = {-1: 128, -2: 128} if algorithm == "FP8_PB_WO" else None
        axis = 0 if algorithm == "FP8_PER_CHANNEL_PER_TOKEN" else None
        packed, scale = kinds.FP8QTensor.quantize(weight.float(), axis=axis, block_sizes=blocks)
        saved = {"weight_scale": scale[:, None, :, None] if blocks else scale.squeeze()}
        if algorithm == "FP8":
            saved["input_scale"] = torch.tensor(INPUT_SCALE)
        return packed, saved, {"scale": scale, "block_sizes": blocks}

    def quantize(weight):
        make = {"NVFP4": nvfp4, "MXFP4": mxfp4, "MXFP8": mxfp8}.get(algorithm, fp8)
        packed, saved, scales = make(weight)
        return saved | {"weight": packed._quantized_data}, packed.dequantize(
            torch.float32, **scales
        )

    convert = module("modelopt.torch.export.convert_hf_config").convert_hf_quant_config_format
    return each_module(weights, convert({"quantization": {"quant_algo": algorithm}}), quantize)


def on_a_grid(weight, group, zero_points, bits=4):
    """For makers that pack what a calibration found: an f16 Linear, its scales and zero points."""
    generator = torch.Generator().manual_seed(int(weight.view(torch.int16).sum()) % 2**31)
    group_of = torch.arange(weight.shape[1]) // (group if group > 0 else weight.shape[1])
    shape = (len(weight), int(group_of[-1]) + 1)
    scales = ((1 + torch.rand(shape, generator=generator)) / 2 ** (bits + 3)).half()
    zeros = zero_points(torch.randint(16, shape, generator=generator)).half() * 2 ** (bits - 4)
    codes = torch.randint(2**bits, weight.shape, generator=generator)
    return linear((codes - zeros[:, group_of]) * scales[:, group_of]), scales, zeros, group_of.int()


def symmetric(zeros):
    return torch.full_like(zeros, 8)


def asymmetric(zeros):
    return zeros


def zero_only_last(zeros):
    """AutoGPTQ's packer loses the later zero points of a word that has a 0."""
    return torch.where(torch.arange(len(zeros))[:, None] % 8 == 7, zeros % 2 * 15, zeros.clamp(1))


def gptqmodel(weights, layout, zero_points, group=128, bits=4):
    kind = module("gptqmodel.nn_modules.qlinear.torch").TorchLinear
    settings = {"bits": bits, "group_size": group, "sym": zero_points is symmetric}
    settings["desc_act"] = False
    configs = module("gptqmodel.quantization.config")
    config = configs.QuantizeConfig(**settings, format=configs.FORMAT(layout))

    def quantize(weight):
        packed = kind(**settings, in_features=weight.shape[1], out_features=len(weight))
        packed.pack_original(*on_a_grid(weight, group, zero_points, bits))
        exact = module("gptqmodel.nn_modules.qlinear").PackableQuantLinear.dequantize_weight(packed)
        if layout == "gptq":
            with torch.inference_mode():
                module("gptqmodel.utils.model").convert_gptq_v2_to_v1_format_module(packed, config)
        return packed.state_dict(), exact.T

    return each_module(weights, json.loads(json.dumps(config.to_dict())), quantize)


def gptqmodel_fp8(weights, method, block=None):
    settings = {"weight_scale_method": method, "weight_block_size": block}
    config = module("gptqmodel.quantization.config").FP8Config(**settings)
    kind = module("gptqmodel.nn_modules.qlinear.fp8")

    def quantize(weight):
        values, scales = kind.quantize_fp8_weight(weight, **settings)
        axis = None if block else 0
        exact = kind.dequantize_fp8(values, scale_inv=scales, axis=axis, target_dtype=torch.float32)
        return {"weight": values, "weight_scale_inv": scales}, exact

    return each_module(weights, json.loads(json.dumps(config.to_dict())), quantize)


def auto_gptq(weights, zero_points, group):
    kind = module("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear

    def quantize(weight):
        packed = kind(4, group, *weight.shape[::-1], bias=True)  # as its make_quant does
        source, scales, zeros, group_of = on_a_grid(weight, group, zero_points)
        packed.pack(source, scales.float(), zeros.float(), group_of)
        saved = packed.state_dict()
        packed.scales, packed.bias = packed.scales.float(), None  # f16 products are slow
        return saved, packed(torch.eye(weight.shape[1])).T

    return each_module(weights, {"quant_method": "gptq", "bits": 4, "group_size": group}, quantize)


def auto_awq(weights, group):
    kind = module("awq.modules.linear.gemm").WQLinear_GEMM
    dequantize = module("awq.utils.packing_utils").dequantize_gemm

    def quantize(weight):
        source, scales, zeros, _ = on_a_grid(weight, group, asymmetric)
        saved = kind.from_linear(source, 4, group, scales=scales.T, zeros=zeros.T).state_dict()
        return saved, dequantize(**saved, bits=4, group_size=group).T

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    return each_module(weights, config, quantize)


def transformers_fp8(weights, scale_fmt):
    integration = module("transformers.integrations.finegrained_fp8")
    config = module("transformers").FineGrainedFP8Config(scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)

    def quantize(weight):
        saved = integration.Fp8Quantize(quantizer)._quantize_one("proj.weight", weight)
        saved = {name.removeprefix("proj."): tensor for name, tensor in saved.items()}
        return saved, transformers_dequantized(saved["weight"], saved["weight_scale_inv"])

    return each_module(weights, json.loads(config.to_json_string()), quantize)


def transformers_dequantized(values, scales):
    kind = module("transformers.integrations.finegrained_fp8").Fp8Dequantize
    return kind(None)._dequantize_one(values, scales, torch.float32)
