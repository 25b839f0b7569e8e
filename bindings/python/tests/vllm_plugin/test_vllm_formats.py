"""Each format, from a checkpoint's tensors through vLLM's loaders and layer."""

from dataclasses import replace

import pytest
import torch
from server_checkpoints import FP8_BOUND, SCHEMES, Checkpoint, relative_error
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm_layers import Block, bytes_held, only_the_best, own_routing

pytestmark = pytest.mark.usefixtures("one_rank")
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
both_routings = pytest.mark.parametrize("routing", [None, own_routing], ids=["logits", "ids"])


@every_scheme
@both_routings
def test_the_result_is_within_its_bound_and_the_same_in_any_batch(scheme, routing, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    block = Block(Checkpoint(scheme), custom_routing_function=routing)
    assert block.method.method_name == SCHEMES[scheme].method
    assert block.method.is_monolithic == (routing is None)
    block.check()
    x, logits = block.batch(70)
    whole = block(x, logits)
    for part in slice(0, 0), slice(5, 6), slice(9, 26):
        assert torch.equal(block(x[part], logits[part]), whole[part])


@every_scheme
def test_there_is_no_second_copy_of_the_weights(scheme):
    block = Block(Checkpoint(scheme), load=False)
    block.load_weights(block.checkpoint.tensors.items())
    loaded = sum(parameter.nbytes for parameter in block.parameters())
    block.finish_loading()
    widened = 0.025 if SCHEMES[scheme].form.zero_points else 0  # they are packed in 16 bits
    assert bytes_held(block) <= (1.005 + widened) * loaded


@every_scheme
@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_a_reload_puts_new_weights_where_the_old_ones_were(scheme, mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    block = Block(Checkpoint(scheme))
    layer, held = block.method.moe_kernel.fused_experts.layer, bytes_held(block)
    x, logits = block.batch()
    for seed in 1, 2:
        block.reload(Checkpoint(scheme, seed=seed))
        expected = Block(block.checkpoint)(x, logits)
        assert torch.equal(layer(x, logits=logits), expected)  # as a graph would run it
        assert torch.equal(block(x, logits), expected)
    assert bytes_held(block) == held


@every_scheme
def test_the_load_balancer_can_move_experts_as_rows(scheme):
    block = Block(Checkpoint(scheme))
    assert block.method.supports_eplb
    x, logits = block.batch()
    before = block(x, logits := only_the_best(logits))
    block.roll_experts(3)
    assert torch.equal(block(x, logits.roll(3, 1)), before)


def test_parameters_may_be_given_other_memory():
    block, other = Block(Checkpoint("fp8")), Block(Checkpoint("fp8", seed=1))
    for old, new in zip(block.parameters(), other.parameters(), strict=True):
        old.data = new.data.clone()
    assert torch.equal(block(*block.batch()), other(*block.batch()))


def test_a_reload_changes_the_static_scales_too():
    block, checkpoint = Block(Checkpoint("fp8-static")), Checkpoint("fp8-static")
    before = block(*block.batch())
    checkpoint.tensors["5.down_proj.input_scale"] = torch.tensor(1.0)  # the largest counts
    block.reload(checkpoint)
    after = block(*block.batch())
    assert torch.equal(after, Block(checkpoint)(*block.batch())) and not torch.equal(after, before)


@torch.compiler.set_stance("force_eager")  # else vLLM compiles its quantiser
def test_weights_that_vllm_quantises_as_it_loads_them():
    online = OnlineQuantizationConfig(resolve_quantization_config("fp8_per_block", None))
    block = Block(Checkpoint("bf16"), quant_config=online)
    x, logits = block.batch()
    for seed in 0, 1:
        if seed:
            block.reload(Checkpoint("bf16", seed=seed))
        routed, exact = block.routed, block.checkpoint.exact
        assert block.is_ours and routed.w13_weight.dtype == torch.float8_e4m3fn
        gate_up, down = (
            values.double() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
            for values, scales in [
                (routed.w13_weight, routed.w13_weight_scale_inv),
                (routed.w2_weight, routed.w2_weight_scale_inv),
            ]
        )
        for name, rounded in zip(list(exact), [*gate_up.chunk(2, 1), down], strict=True):
            assert relative_error(rounded, exact[name]) < 2**-4  # e4m3's largest rounding error
            exact[name] = rounded.cpu()
        assert block.error(block(x, logits), x, logits) < FP8_BOUND


@pytest.mark.parametrize("scheme", ["bf16", "mxfp4"])
def test_gpt_oss(scheme):
    """Its rows of gate and up alternate, and its module has a loader of its own."""
    config = {"quant_method": "gpt_oss_mxfp4"} if scheme == "mxfp4" else None
    checkpoint = Checkpoint(replace(SCHEMES[scheme], config=config), width=96, bias=True)
    options = {"activation": "swigluoai", "routed_experts_cls": GptOssRoutedExperts}
    block = Block(checkpoint, load=False, **options)
    for name, parameter in block.routed.named_parameters():
        prefix, _, key = name.partition("_")
        for expert in range(checkpoint.experts):
            sides = ("gate", "up") if prefix == "w13" else ("down",)
            parts = [checkpoint.tensors[f"{expert}.{side}_proj.{key}"] for side in sides]
            parts = [part.view(torch.uint8) if part.itemsize == 1 else part for part in parts]
            tensor = torch.stack(parts, dim=1).flatten(0, 1)
            tensor = tensor.T if scheme == "bf16" and key == "weight" else tensor
            parameter.weight_loader(parameter, tensor, name, f"gpt_oss_{prefix}", expert)
    block.finish_loading()

    def activation(rows):
        gate, up = rows.chunk(2, dim=1)
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)

    block.check(activation=activation)
