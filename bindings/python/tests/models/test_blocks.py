"""transformers' own MoE blocks, with random weights, as the reference for routing and experts."""

import cases
import moekern
import pytest
import stage_oracle
from moekern._check import oracle

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 16, 4, 256, 512, 192
SHAPE = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts_per_tok": TOP_K}

pytestmark = pytest.mark.parametrize("encoding", ["bf16", "fp8"])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def random_experts(count, seed, encoding):
    """Arguments for a Layer, and the float32 gate, up and down that they stand for."""
    gate_up = cases.normal((count, 2 * WIDTH, HIDDEN), seed, HIDDEN**-0.5)
    down = cases.normal((count, HIDDEN, WIDTH), seed + 1, WIDTH**-0.5)
    parts = cases.encode(gate_up, down, encoding)
    return parts, [torch.from_numpy(w).float() for w in stage_oracle.dequantize_layer(*parts)]


def randomize(block, encoding):
    parts, (gate, up, down) = random_experts(EXPERTS, 1, encoding)
    block.experts.gate_up_proj.copy_(torch.cat([gate, up], dim=1))
    block.experts.down_proj.copy_(down)
    block.gate.weight.copy_(torch.from_numpy(cases.normal((EXPERTS, HIDDEN), 3, HIDDEN**-0.5, "f")))
    x = cases.normal((TOKENS, HIDDEN), 4)
    return parts, x, torch.from_numpy(x.astype("f"))


def check(name, found, exact, encoding):
    exact = exact.double().numpy()
    overall, worst_row = oracle.error(found, exact), oracle.error(found, exact, axis=1).max()
    print(f"\n{name}, {encoding}: error {overall:.3%}, worst row {worst_row:.3%}")
    assert overall < oracle.BATCH_BOUND[encoding]
    assert worst_row < oracle.ROW_BOUND[encoding]


@pytest.mark.parametrize("renormalize", [True, False])
def test_qwen3_moe(tensors, encoding, renormalize):
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    config = qwen.Qwen3MoeConfig(
        **SHAPE, num_experts=EXPERTS, norm_topk_prob=renormalize, experts_implementation="eager"
    )
    block = qwen.Qwen3MoeSparseMoeBlock(config)
    parts, x, x32 = randomize(block, encoding)

    layer = moekern.Layer(*map(tensors.put, parts), top_k=TOP_K, renormalize=renormalize)
    y = layer(tensors.put(x), logits=block.gate(x32)[0].to(tensors.device))
    check(f"Qwen3-MoE on {tensors.device}", tensors.get(y), block(x32[None])[0], encoding)


def test_deepseek_v3(tensors, encoding):
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    config = deepseek.DeepseekV3Config(
        **SHAPE, n_routed_experts=EXPERTS, n_group=4, topk_group=2, experts_implementation="eager"
    )
    block = deepseek.DeepseekV3MoE(config)
    parts, x, x32 = randomize(block, encoding)
    bias = cases.normal(EXPERTS, 5, 0.1, "f")
    block.gate.e_score_correction_bias.copy_(torch.from_numpy(bias))
    shared_parts, shared_weights = random_experts(1, 6, encoding)
    for name, weight in zip(("gate_proj", "up_proj", "down_proj"), shared_weights, strict=True):
        getattr(block.shared_experts, name).weight.copy_(weight[0])

    routed = moekern.Layer(
        *map(tensors.put, parts),
        top_k=TOP_K,
        score="sigmoid",
        bias=tensors.put(bias),
        groups=config.n_group,
        top_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )
    shared = moekern.Layer(*map(tensors.put, shared_parts), top_k=1)
    x, logits = tensors.put(x), block.gate(x32)[0].to(tensors.device)
    outputs = routed(x, logits=logits), shared(x, logits=logits[:, :1])
    y = sum(oracle.wide(tensors.get(output)) for output in outputs)
    check(f"DeepSeek-V3 on {tensors.device}", y, block(x32), encoding)
