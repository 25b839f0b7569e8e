"""Generates text with a Hugging Face model whose experts run on moekern."""

import argparse
import sys
import time
from typing import Any

import moekern
import moekern.transformers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    default_model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    add("model", nargs="?", default=default_model, help="a name on the hub, or a folder")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="float32: CPU only")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cpu, cuda[:N]")
    add("--prompt", default="Why is the sky blue? Answer in two sentences.", help="what to ask")
    add("--max-new-tokens", type=int, default=64, help="the longest reply")
    add("--compare", action="store_true", help="compare with transformers' own experts")
    arguments = parser.parse_args()
    if arguments.max_new_tokens < 1 or not arguments.prompt:
        parser.error("--max-new-tokens must be at least 1, and --prompt not empty")
    return arguments


def load(name: str, dtype: str, device: str) -> tuple[Any, Any]:
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as reason:
        sys.exit(f"cannot load {name}: {reason}")
    return model.to(device), tokenizer


def encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt")
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def generate(label: str, model: Any, tokenizer: Any, prompt: Any, limit: int) -> Any:
    """Prints the greedy reply, and returns the tokens of prompt and reply."""
    start = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=limit, do_sample=False)
    reply = tokens[0, prompt["input_ids"].shape[1] :].tolist()
    print(f"\n{label} ({len(reply)} tokens in {time.perf_counter() - start:.1f} s):")
    text = tokenizer.decode(reply, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    print(text, flush=True)
    return tokens


def run(arguments: argparse.Namespace) -> None:
    info = moekern.Context(arguments.device).info  # a bad device fails before the download
    model, tokenizer = load(arguments.model, arguments.dtype, arguments.device)
    own_experts = model.get_experts_implementation()
    layers = moekern.transformers.install(model)
    print(f"{layers} MoE layers in {arguments.dtype} on {info.name} ({info.kernels})")

    prompt = encode(tokenizer, arguments.prompt).to(arguments.device)
    tokens = generate("moekern", model, tokenizer, prompt, arguments.max_new_tokens)
    if not arguments.compare:
        return

    logits = model(tokens).logits[0].double()
    model.set_experts_implementation(own_experts)
    own_tokens = generate("transformers", model, tokenizer, prompt, arguments.max_new_tokens)
    own_logits = model(tokens).logits[0].double()
    error = (logits - own_logits).norm() / own_logits.norm()
    agreeing = (logits.argmax(-1) == own_logits.argmax(-1)).sum()
    print(f"\nlogits: relative L2 error {error:.2e}")
    print(f"best token: the same at {agreeing} of {len(logits)} positions")
    print(f"text: {'the same' if torch.equal(tokens, own_tokens) else 'differs'}")


def main() -> None:
    try:
        with torch.no_grad():
            run(parse_arguments())
    except moekern.Error as error:
        sys.exit(f"moekern: {error}")


if __name__ == "__main__":
    main()
