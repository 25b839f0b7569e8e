"""Each family's MoE block from transformers, with small random weights, and what it computes."""

import copy
import functools
import importlib
from types import SimpleNamespace

import torch
import transformers

# With 48 experts, one or two tokens take the GPU's one-launch kernel. The bound on a row's error
# holds from a width of 512.
EXPERTS, TOP_K, HIDDEN, WIDTH, VOCABULARY, TOKENS = 48, 4, 128, 512, 100, 300
IDENTITY_EXPERTS, LATENT, VISION_WIDTH = 24, 64, 576

# Configs name these in different ways, and ignore the names that they do not know.
SHAPE = {
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "moe_intermediate_size": WIDTH,
    "num_experts_per_tok": TOP_K,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "experts_implementation": "eager",
}
LOCAL, PLAIN, ROUTED = (
    {n: EXPERTS} for n in ("num_local_experts", "num_experts", "n_routed_experts")
)
ERNIE = {"moe_num_experts": EXPERTS, "moe_k": TOP_K}
GROUPS = {"n_group": 8, "topk_group": 3}
NO_GROUPS = {"n_group": 1, "topk_group": 1}
V4 = ROUTED | {"swiglu_limit": 1.25, "vocab_size": VOCABULARY, "num_hidden_layers": 1}
NEMOTRON = ROUTED | {"moe_shared_expert_intermediate_size": 768, "routed_scaling_factor": 2.5}


def family(package, block, config, *arguments, config_type=None, **settings):
    def build(**changes):
        module = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
        options = SHAPE | config | settings | changes
        made = transformers.AutoConfig.for_model(config_type or package, **options)
        return getattr(module, block)(made, *arguments).eval().requires_grad_(False)

    return build


FAMILIES = {
    "Mixtral": family("mixtral", "MixtralSparseMoeBlock", LOCAL, num_experts_per_tok=2),
    "Qwen2-MoE": family(
        "qwen2_moe", "Qwen2MoeSparseMoeBlock", PLAIN, shared_expert_intermediate_size=4 * WIDTH
    ),
    "Qwen3-MoE": family("qwen3_moe", "Qwen3MoeSparseMoeBlock", PLAIN, norm_topk_prob=True),
    "Qwen3-Next": family(
        "qwen3_next", "Qwen3NextSparseMoeBlock", PLAIN, shared_expert_intermediate_size=WIDTH
    ),
    "Qwen3.5": family(
        "qwen3_5_moe",
        "Qwen3_5MoeSparseMoeBlock",
        PLAIN,
        config_type="qwen3_5_moe_text",
        shared_expert_intermediate_size=WIDTH,
    ),
    "OLMoE": family("olmoe", "OlmoeSparseMoeBlock", PLAIN),
    "Granite-MoE": family("granitemoe", "GraniteMoeMoE", LOCAL),
    "Granite-MoE-shared": family(
        "granitemoeshared", "GraniteMoeSharedDecoderLayer", LOCAL, 0, shared_intermediate_size=1024
    ),
    "DeepSeek-V2": family(
        "deepseek_v2",
        "DeepseekV2Moe",
        ROUTED | GROUPS,
        topk_method="group_limited_greedy",
        routed_scaling_factor=16.0,
    ),
    "DeepSeek-V2-Lite": family("deepseek_v2", "DeepseekV2Moe", ROUTED, topk_method="greedy"),
    "DeepSeek-V3": family("deepseek_v3", "DeepseekV3MoE", ROUTED | GROUPS),
    "Kimi-K2": family(
        "deepseek_v3", "DeepseekV3MoE", ROUTED | NO_GROUPS, routed_scaling_factor=2.827
    ),
    "GLM-4.5": family("glm4_moe", "Glm4MoeMoE", ROUTED, routed_scaling_factor=2.5),
    "DeepSeek-V4": family(
        "deepseek_v4", "DeepseekV4SparseMoeBlock", V4, 0, mlp_layer_types=["moe"]
    ),
    "DeepSeek-V4-table": family(
        "deepseek_v4", "DeepseekV4SparseMoeBlock", V4, 0, mlp_layer_types=["hash_moe"]
    ),
    "Llama-4": family(
        "llama4", "Llama4TextMoe", LOCAL, config_type="llama4_text", num_experts_per_tok=1
    ),
    "gpt-oss": family("gpt_oss", "GptOssMLP", LOCAL),
    "ERNIE-4.5": family("ernie4_5_moe", "Ernie4_5_MoeSparseMoeBlock", ERNIE, use_bias=True),
    "ERNIE-4.5-unshared": family(
        "ernie4_5_moe", "Ernie4_5_MoeSparseMoeBlock", ERNIE, moe_num_shared_experts=0
    ),
    "ERNIE-4.5-VL": family(
        "ernie4_5_vl_moe",
        "Ernie4_5_VLMoeMoeBlock",
        ERNIE,
        config_type="ernie4_5_vl_moe_text",
        moe_intermediate_size=[WIDTH, VISION_WIDTH],
    ),
    "Phi-MoE": family(
        "phimoe", "PhimoeSparseMoeBlock", LOCAL, num_experts_per_tok=2, router_jitter_noise=0.1
    ),
    "MiniMax-M2": family("minimax_m2", "MiniMaxM2SparseMoeBlock", LOCAL),
    "Nemotron-H": family("nemotron_h", "NemotronHMoE", NEMOTRON | GROUPS, mlp_bias=True),
    "Nemotron-H-latent": family("nemotron_h", "NemotronHMoE", NEMOTRON, moe_latent_size=LATENT),
    "Gemma-4": family(
        "gemma4",
        "Gemma4TextDecoderLayer",
        PLAIN,
        0,
        config_type="gemma4_text",
        enable_moe_block=True,
        top_k_experts=TOP_K,
    ),
    "LongCat": family(
        "longcat_flash",
        "LongcatFlashMoE",
        ROUTED,
        moe_topk=TOP_K,
        zero_expert_num=IDENTITY_EXPERTS,
        expert_ffn_hidden_size=WIDTH,
    ),
}


def rounded(tensor):
    return tensor.bfloat16().float()


@functools.cache
def _normal_pool():
    return torch.randn(12_000_000, generator=torch.Generator().manual_seed(0))


def randomize(block):
    """Values that bf16 holds exactly, large enough that every bias, gate and clamp matters."""
    pool = _normal_pool()
    for name, tensor in (*block.named_parameters(), *block.named_buffers()):
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCABULARY, EXPERTS).argsort()[:, :TOP_K])
            continue
        start = torch.randint(len(pool) - tensor.numel(), ())
        normal = pool[start : start + tensor.numel()].view(tensor.shape)
        if name.endswith("e_score_correction_bias"):
            values = 0.05 * normal
        elif name.endswith("bias"):
            values = 0.5 * normal
        elif tensor.ndim <= 1:
            values = 1 + 0.25 * normal
        elif name.endswith("gate_up_proj") and hasattr(block, "experts"):
            values = normal * HIDDEN**-0.5 * max(1, getattr(block.experts, "limit", 0) / 2)
        else:
            values = normal * (WIDTH if "down" in name or "output" in name else HIDDEN) ** -0.5
        tensor.copy_(rounded(values))
    return block


def placed(block, device, dtype):
    """A copy as from_pretrained would make it: buffers and ERNIE's routers stay float32."""
    block = copy.deepcopy(block)
    for name, parameter in block.named_parameters():
        if not (type(block).__name__.startswith("Ernie") and "gate." in name):
            parameter.data = parameter.data.to(dtype)
    return block.to(device)


def _routers(block):
    rows = (EXPERTS, EXPERTS + IDENTITY_EXPERTS)
    owners = (module for module in block.modules() if getattr(module, "weight", None) is not None)
    return [each for each in owners if each.weight.ndim == 2 and len(each.weight) in rows]


def _forward(name, block, x, inputs):
    """Runs transformers' code, and adds to `inputs` what the Layer's call takes beside `x`."""
    generator = torch.Generator().manual_seed(1)
    match name:
        case "Granite-MoE-shared":
            return block.block_sparse_moe(x[None]) + block.shared_mlp(x[None])
        case "DeepSeek-V4-table":
            inputs["token_ids"] = torch.randint(VOCABULARY, (TOKENS,), generator=generator)
            return block(x[None], inputs["token_ids"][None])
        case "ERNIE-4.5-VL":
            inputs["token_types"] = torch.randint(3, (TOKENS,), generator=generator)
            return block(x[None], inputs["token_types"][None])[0]
        case "Nemotron-H-latent":
            inputs.update(x=rounded(block.fc1_latent_proj(x)), router_input=x)
            _, weights, ids = block.gate(x)
            return block.experts(inputs["x"], ids, weights)
        case "Gemma-4":

            def take_router_input(_, arguments):
                inputs["router_input"] = rounded(arguments[0])
                return inputs["router_input"]

            with block.router.proj.register_forward_pre_hook(take_router_input):
                _, weights, ids = block.router(x)
            inputs["x"] = rounded(block.pre_feedforward_layernorm_2(x))
            return block.experts(inputs["x"], ids, weights)
        case "Llama-4" | "gpt-oss":
            return block(x[None])[0]
    return block(x[None])


def _run(name, block, x):
    """The block's inputs, its output, and the weights that it gave its experts, as [T, E]."""
    inputs, choices = {"x": x}, []
    experts = [module for path, module in block.named_modules() if path.split(".")[-1] == "experts"]
    hooks = [e.register_forward_pre_hook(lambda _, given: choices.append(given)) for e in experts]
    y = _forward(name, block, x, inputs).reshape(TOKENS, -1)
    for hook in hooks:
        hook.remove()
    if name == "Llama-4":
        return inputs, y, block.router(x)[0]
    if name == "LongCat":  # its block may keep the identity experts' routes to itself
        *_, weights, ids = block.router(x)
        choices = [(x, ids, weights)]
    scores = torch.zeros(TOKENS, sum(len(router.weight) for router in _routers(block)))
    is_vision = inputs.get("token_types", torch.zeros(TOKENS)) > 0
    for bank, (_, ids, weights) in enumerate(choices):
        scores[(is_vision == bank).nonzero(), bank * EXPERTS + ids] = weights
    return inputs, y, scores


def _is_clear_of_ties(name, block, x, scores):
    """The tokens whose routing survives a nudge of the logits, in two opposite directions."""
    weights = [router.weight for router in _routers(block)]
    originals = [weight.clone() for weight in weights]
    nudges = [1e-6 * torch.randn_like(weight) for weight in weights]
    clear = torch.ones(TOKENS, dtype=torch.bool)
    for sign in (1, -1, 0):
        for weight, original, nudge in zip(weights, originals, nudges, strict=True):
            weight.copy_(original + sign * nudge)
        if sign:
            clear &= torch.isclose(_run(name, block, x)[2], scores, 0.02, 0).all(dim=1)
    return clear


def reference(name):
    """The float32 block, and its inputs, logits, scores and output for tokens without near-ties."""
    torch.manual_seed(0)
    block = randomize(FAMILIES[name]())
    x = rounded(torch.randn(TOKENS, HIDDEN))
    inputs, y, scores = _run(name, block, x)
    source = inputs.get("router_input", x)
    linear = torch.nn.functional.linear
    logits = [linear(source, each.weight, getattr(each, "bias", None)) for each in _routers(block)]
    clear = _is_clear_of_ties(name, block, x, scores)
    assert clear.sum() > 0.97 * TOKENS
    return SimpleNamespace(
        name=name,
        block=block,
        inputs={key: value[clear] for key, value in inputs.items()},
        logits=torch.cat(logits, dim=1)[clear],
        scores=scores[clear],
        y=y[clear],
    )
