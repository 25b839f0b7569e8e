"""What a checkpoint's configs say of quantisation, where its tensors cannot tell."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

from .._errors import INT_MAX, Error, Status, integer
from .._packed import Encoding
from .._weights import Quantization
from ._config import section
from ._files import Files

# Older quantisers leave config.json as it was. Each writes a file of its own.
_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_LAYOUT_KEYS = ("checkpoint_format", "format", "version")
_LAYOUTS: dict[str, dict[str, Encoding]] = {  # the first of each is its default
    "gptq": {"gptq": "gptq", "gptq_v2": "gptq_v2"},
    "awq": {"gemm": "awq"},
}
_MODELOPT: dict[str, Quantization] = {"FP8_PER_CHANNEL_PER_TOKEN": "tokens", "FP8_PB_WO": "none"}


@dataclasses.dataclass(frozen=True)
class Scheme:
    """Of one module. None leaves a matter to the tensors."""

    block: object = None
    symmetric: bool = True
    quantization: Quantization | None = None
    static: bool | None = None


class Quantizer:
    def __init__(self, files: Files, stated: dict[str, Any]) -> None:
        self._files = files
        self._in_config = stated
        self._schemes: dict[tuple[str, int], Scheme] = {}
        _refuse_transforms(section(section(stated, "transform_config"), "config_groups"))

    @functools.cached_property
    def _stated(self) -> dict[str, Any]:
        if self._in_config:
            return self._in_config
        for file, method in _OWN_FILES.items():
            if found := self._files.optional_object(file):
                return {"quant_method": method} | (section(found, "quantization") or found)
        return {}

    @property
    def _method(self) -> str:
        return str(self._stated.get("quant_method") or "").lower()

    @property
    def remark(self) -> str:
        return f" (quant_method {self._method!r})" if self._method else ""

    def not_run(self, name: str, form: str) -> Error:
        message = f"{name} is in a format that moekern does not run: {form}{self.remark}"
        return Error(message, Status.UNSUPPORTED)

    @functools.cached_property
    def group_sizes(self) -> set[int]:
        """All that are stated, for the whole model or for some modules."""
        sizes = (size for size in _group_sizes(self._stated) if size not in (None, -1))
        return {integer("the config's group_size", size, 1, INT_MAX) for size in sizes}

    def qweight_encoding(self, name: str) -> Encoding:
        """Shapes do not tell: GPTQ's versions have the same, and AWQ's do if N equals K."""
        if (layouts := _LAYOUTS.get(self._method)) is None:
            raise self.not_run(name, "a qweight that no config says is GPTQ's or AWQ's")
        if self._stated.get("backend") == "llm-awq":
            raise self.not_run(name, "backend 'llm-awq'")
        stated = {key: self._stated[key] for key in _LAYOUT_KEYS if self._stated.get(key)}
        found = {str(value).lower() for value in stated.values()} or {next(iter(layouts))}
        if len(found) > 1 or not found <= layouts.keys():
            raise self.not_run(name, " with ".join(f"{k} {v!r}" for k, v in stated.items()))
        return layouts[found.pop()]

    def scheme(self, name: str, bits: int) -> Scheme:
        """That of the module with this tensor. The first expert stands for all, on every rank."""
        key = (re.sub(r"experts\.\d+", "experts.0", name).rpartition(".")[0], bits)
        if key not in self._schemes:
            group = self._group(*key)
            self._schemes[key] = self._overall() if group is None else _of_group(group)
        return self._schemes[key]

    def _overall(self) -> Scheme:
        stated = self._stated
        quantization = _MODELOPT.get(str(stated.get("quant_algo")))
        if self._method == "fbgemm_fp8":
            quantization = "tokens"
        elif stated.get("scale_fmt") == "ue8m0":
            quantization = "power_of_two"
        static = {"static": True, "dynamic": False}.get(str(stated.get("activation_scheme")))
        return Scheme(stated.get("weight_block_size"), quantization=quantization, static=static)

    def _group(self, module: str, bits: int) -> dict[str, Any] | None:
        """Of compressed-tensors' or ModelOpt's. A name or a pattern wins over a class."""
        listed = section(self._stated, "config_groups")
        groups = [section(listed, name) for name in listed]
        groups = [g for g in groups if section(g, "weights").get("num_bits", bits) == bits]
        named = [g for g in groups if any(_names(target, module) for target in _targets(g))]
        classes = [g for g in groups if any(target.isidentifier() for target in _targets(g))]
        # Targets are the modules' names in memory, which saving may have changed.
        return next(iter(named or classes), groups[0] if len(groups) == 1 else None)


def _of_group(group: dict[str, Any]) -> Scheme:
    weights, inputs = section(group, "weights"), section(group, "input_activations")
    quantization: Quantization | None = None if inputs else "none"
    if inputs.get("strategy") in ("token", "group"):
        quantization = "tokens" if inputs["strategy"] == "token" else "groups"
    static = None if inputs.get("dynamic") is None else not inputs["dynamic"]
    symmetric = weights.get("symmetric") is not False
    return Scheme(weights.get("block_structure"), symmetric, quantization, static)


def _targets(group: dict[str, Any]) -> list[str]:
    targets = group.get("targets") or []
    return [str(target) for target in (targets if isinstance(targets, list) else [targets])]


def _names(target: str, module: str) -> bool:
    if not target.startswith("re:"):
        return f"{module}.".startswith(f"{target}.")
    try:
        return re.match(target.removeprefix("re:"), module) is not None
    except re.error as reason:
        raise Error(f"config.json has the target {target!r}; it is no pattern: {reason}") from None


def _group_sizes(values: dict[str, Any]) -> Iterator[object]:
    for key, value in values.items():
        if key in ("group_size", "q_group_size"):
            yield value
        elif isinstance(value, dict) and not key.endswith("activations"):
            yield from _group_sizes(value)


def _refuse_transforms(groups: dict[str, Any]) -> None:
    """Weights that were rotated to meet rotated activations look like any others."""
    for name in groups:
        steps = section(groups, name).get("apply")
        for step in steps if isinstance(steps, list) else ():
            if isinstance(step, dict) and step.get("location") in ("input", "output"):
                raise Error(
                    f"config.json's transform_config has {name}, which changes a module's "
                    f"{step['location']} at run time; moekern runs only transforms of weights",
                    Status.UNSUPPORTED,
                )
