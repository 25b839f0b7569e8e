"""CUDA graphs, and vLLM's Triton path beside ours."""

import pytest
import torch
from moekern.vllm import _choice
from server_checkpoints import SCHEMES, Checkpoint
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm_layers import Block, new_config, only_the_best, own_routing

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("one_rank")]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("tokens", "routing", "mode"),
    [(1, None, "direct"), (300, None, "layerwise"), (4, own_routing, "direct")],
)
def test_a_graph_runs_new_tokens_new_weights_and_moved_experts(
    scheme, tokens, routing, mode, monkeypatch
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    block = Block(Checkpoint(scheme), custom_routing_function=routing)
    x, logits = block.batch(tokens)
    block(x, logits)  # as vLLM does, to size its workspace
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = block(x, logits)

    new_x, new_logits = block.batch(tokens, seed=2)
    x.copy_(new_x)
    logits.copy_(only_the_best(new_logits))
    graph.replay()
    assert torch.equal(output, block(x, logits))

    block.reload(Checkpoint(scheme, seed=1))
    graph.replay()
    expected = Block(block.checkpoint, custom_routing_function=routing)(x, logits)
    assert torch.equal(output, expected)

    block.roll_experts(3)
    graph.replay()
    assert not torch.equal(output, expected)
    logits.copy_(logits.roll(3, 1))
    graph.replay()
    assert torch.equal(output, expected)


@pytest.mark.parametrize(
    ("scheme", "launches"), [("bf16", 1), ("fp8", 1), ("mxfp4", 2), ("nvfp4", 2), ("int4", 2)]
)
def test_decoding_from_logits_takes_no_launch_for_routing(scheme, launches):
    """With four bits, Hopper's combine has a launch of its own."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper's kernels are held to this")
    block = Block(Checkpoint(scheme, hidden=1024, width=512))
    x, logits = block.batch(1)
    block(x, logits)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        block(x, logits)
        torch.cuda.synchronize()
    on_gpu = torch.autograd.DeviceType.CUDA
    assert len([event for event in profile.events() if event.device_type == on_gpu]) == launches


@pytest.mark.parametrize("scheme", ["bf16", "fp8"])
def test_beside_vllms_triton_path(scheme, monkeypatch):
    checkpoint = Checkpoint(scheme, experts=32, hidden=1024, width=512)
    options = {"top_k": 8, "custom_routing_function": own_routing}
    blocks = {"moekern": Block(checkpoint, **options), "logits": Block(checkpoint, top_k=8)}
    monkeypatch.setattr(RoutedExperts, "_get_quant_method", _choice._vllm_method)
    config = new_config()
    config.kernel_config.moe_backend = "triton"
    blocks["triton"] = Block(checkpoint, config, **options)
    assert type(blocks["triton"].method.moe_kernel.fused_experts).__name__ == "TritonExperts"

    x, logits = blocks["triton"].batch(1024)
    errors, varying = {}, {}
    for name, block in blocks.items():
        whole = block(x, logits)
        errors[name] = block.error(whole, x, logits)
        varying[name] = [
            tokens
            for tokens in (1, 2, 7, 16, 33, 64, 200, 512)
            if not torch.equal(block(x[:tokens], logits[:tokens]), whole[:tokens])
        ]
    print(f"{scheme}: errors {errors}; batches with other bits {varying}")
    for name in "moekern", "logits":
        assert errors[name] < min(checkpoint.bound, 1.05 * errors["triton"])
        assert not varying[name]
    assert errors["triton"] < 2 * checkpoint.bound  # so the comparison means something
