"""Whole transformers models, small and with random weights."""

import torch
import transformers

SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}


def small_model(kind="granitemoe", experts_implementation=None, **options):
    torch.manual_seed(0)
    routing = {"num_local_experts": 8, "num_experts_per_tok": 3}
    config = transformers.AutoConfig.for_model(kind, **SMALL | routing | options)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=experts_implementation
    )
    return model.eval().requires_grad_(False)


def small_tokens():
    return torch.randint(2, 128, (4, 64), generator=torch.Generator().manual_seed(1))
