"""Records a slice of one trained MoE layer, for test_trained.py on machines with no network.

Usage: python record_granite.py FILE, then set MOEKERN_RECORDING=FILE.
"""

import sys
from pathlib import Path

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYER, EXPERTS, TOKENS = 12, 8, 512
TEXT = Path(__file__).parents[3] / "LICENSE"


def load_model():
    """Raises OSError if the model cannot be had."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(MODEL)


def prose(tokenizer, count):
    return tokenizer(" ".join(TEXT.read_text().split()), return_tensors="pt").input_ids[:, :count]


def record(model, tokenizer):
    """The layer's first experts, with its real inputs and routing; other ids stay out of range."""
    experts = model.model.layers[LAYER].block_sparse_moe.experts
    calls = []
    with experts.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        model.model(prose(tokenizer, TOKENS))
    [(x, ids, weights)] = calls
    return {
        "gate_up": experts.gate_up_proj[:EXPERTS].bfloat16(),  # exact: the checkpoint is bf16
        "down": experts.down_proj[:EXPERTS].bfloat16(),
        "x": x.bfloat16(),
        "ids": ids.int(),
        "weights": weights,
    }


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    from safetensors.torch import save_file

    save_file(record(*load_model()), sys.argv[1], {"model": MODEL, "layer": str(LAYER)})
