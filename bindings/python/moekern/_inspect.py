"""`moekern inspect`."""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from ._errors import Error, Status

DESCRIPTION = (
    "Prints whether each layer of a checkpoint runs, with its recipe, its formats and its tensors' "
    "names. It reads only the configs and the headers of the safetensors or GGUF files."
)
_TITLE_WIDTH = 20
# For the fields that say how a tensor differs from what the library takes.
_REMARKS = {
    "reciprocal": ", which divides",
    "offset": ", plus {}",
    "infinities": ", and then {} of +infinity",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder, a GGUF file, or a name on the Hugging Face hub")
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")
    parser.add_argument("--layer", type=int, help="describe only this layer")
    add_checkpoint_arguments(parser.add_argument)


def add_checkpoint_arguments(add: Callable[..., object]) -> None:
    add("--revision", help="a branch, tag or commit on the hub")
    add("--family", help="a model_type or GGUF architecture with the same MoE block")
    add("--dtype", choices=("bfloat16", "float16"), help="convert unquantised weights to this")


def run(arguments: argparse.Namespace) -> bool:
    try:
        from .checkpoint._describe import describe
    except ImportError as reason:
        raise Error(f"{reason}; install moekern[checkpoint]", Status.UNAVAILABLE) from reason
    found = describe(
        arguments.model, arguments.revision, arguments.family, arguments.dtype, arguments.layer
    )
    print(json.dumps(found, indent=2) if arguments.json else "\n".join(_lines(found)))
    return all(layer["status"] != "refused" for layer in found["layers"])


def _lines(model: dict[str, Any]) -> Iterator[str]:
    yield f"{model['family']}, with {model['decoder_layers']} decoder layers"
    alike: dict[str, list[int]] = {}
    for layer in model["layers"]:
        number, text = layer["layer"], "\n".join(_layer_lines(layer))
        if number >= model["decoder_layers"]:
            text = f" (multi-token predictor){text}"
        alike.setdefault(re.sub(rf"\b(layers|blocks|blk)\.{number}\.", r"\1.N.", text), []).append(
            number
        )
    for text, numbers in alike.items():
        yield f"\nlayer{'s' * (len(numbers) > 1)} {_ranges(numbers)}{text}"


def _ranges(numbers: list[int]) -> str:
    members = set(numbers)
    starts, ends = ([n for n in numbers if n + step not in members] for step in (-1, 1))
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def _layer_lines(layer: dict[str, Any]) -> Iterator[str]:
    yield f": {layer['status']}"
    if "reason" in layer:
        yield f"  {layer['reason']}"
    elif "options" in layer:
        facts = {key: layer[key] for key in ("prefix", "hidden")}
        facts |= {"dtype": layer["dtype"] or "BF16 or F16", "call": ", ".join(layer["call"])}
        for title, value in (facts | layer["options"]).items():
            if value:
                yield from _entry_lines(title, value, "  ")


def _entry_lines(title: str, value: Any, indent: str) -> Iterator[str]:
    """An object's plain fields go on its title's line, and the others below it."""
    if isinstance(value, list):
        for each in value:
            yield from _entry_lines(title.replace("banks", "bank"), each, indent)
        return
    start = f"{indent + title:<{_TITLE_WIDTH}} "
    if not isinstance(value, dict):
        yield start + _word(value)
    elif "name" in value:
        remark = "".join(text.format(value[key]) for key, text in _REMARKS.items() if key in value)
        yield f"{start}{value['name']} {value['dtype']} {value['shape']}{remark}"
    else:
        inner = {key: each for key, each in value.items() if isinstance(each, dict | list)}
        plain = {key: each for key, each in value.items() if key not in inner}
        shown = {key: each for key, each in plain.items() if each or key in ("first", "fill")}
        yield start + ", ".join(k if v is True else f"{k} {_word(v)}" for k, v in shown.items())
        for key, each in inner.items():
            yield from _entry_lines(key, each, f"{indent}  ")


def _word(value: object) -> str:
    """A constant goes without the prefix that its field implies."""
    return re.sub(r"^MOEKERN_(GROUP_RANK|RANK_BY|[A-Z]+)_", "", str(value))
