"""What a checkpoint's quantisation configs say, read together."""

from collections.abc import Iterator
from typing import Any

from .._errors import Error, Status
from .._packed import Encoding
from .._weights import Quantization
from ._config import QUANTIZATION_KEYS, Config
from ._files import Files
from ._quantization_keys import KEYS
from ._rules import NOT_RUN, Facts, Source, Stated, add

# Quantisers' own files, and the method that each stands for if no config names one.
_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": "",
}
_LAYOUTS: dict[str, dict[str, Encoding]] = {  # the first of each is its default
    "gptq": {"gptq": "gptq", "gptq_v2": "gptq_v2"},
    "awq": {"gemm": "awq"},
}


class Scheme:
    """The facts of one module. None leaves a matter to the tensors."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts

    def __getitem__(self, name: str) -> Any:
        return self.facts[name].meaning if name in self.facts else None


class Quantizer:
    def __init__(self, files: Files, config: Config) -> None:
        self._sources: list[Source] = []
        self._overall: Facts = {}
        implied = ""
        for stated in _configs(files, config):
            self._sources.append(source := Source(stated, KEYS))
            implied = implied or _OWN_FILES.get(stated.file, "")
            for name, fact in source.overall.items():
                add(self._overall, name, fact)
        self._method: str = Scheme(self._overall)["method"] or implied
        self.remark = f" (quant_method {self._method!r})" if self._method else ""
        self._anywhere: dict[str, dict[Any, Stated]] = {}
        overrides = (facts for source in self._sources for facts in source.overrides.values())
        for facts in (self._overall, *overrides):
            for name, fact in facts.items():
                if name in ("bits", "kind", "group_size"):
                    self._anywhere.setdefault(name, {}).setdefault(fact.meaning, fact)

    def not_run(self, name: str, form: object) -> Error:
        message = f"{name} is in a format that moekern does not run: {form}{self.remark}"
        return Error(message, Status.UNSUPPORTED)

    def scheme(self, name: str, bits: int, kind: str) -> Scheme:
        """That of the module with this tensor, whose values are "int" or "float" of so many bits.
        Overrides for other formats are not meant for it."""

        def fits(facts: Facts) -> bool:
            other = Scheme(facts)
            return other["bits"] in (None, bits) and other["kind"] in (None, kind, NOT_RUN)

        own: Facts = {}
        for source in self._sources:
            for key, fact in source.override(name.rpartition(".")[0], fits).items():
                add(own, key, fact)
        facts = self._overall | own
        if refused := next((each for each in facts.values() if each.meaning is NOT_RUN), None):
            raise self.not_run(name, refused)
        return Scheme(facts)

    def stated(self, fact: str) -> dict[Any, Stated]:
        """Each meaning that "bits", "kind" or "group_size" has, for the model or any module."""
        return self._anywhere.get(fact, {})

    def qweight_encoding(self, name: str, scheme: Scheme) -> Encoding:
        """Shapes do not tell: GPTQ's versions have the same, and AWQ's do if N equals K."""
        if self._method.endswith("auto-round"):
            named: Encoding | None = scheme["autoround_layout"]
            if named:
                return named
            if stated := scheme.facts.get("autoround_layout"):
                raise self.not_run(name, stated)
            if scheme["symmetric"]:  # older files name no packing, but GPTQ's versions agree here
                return "gptq"
        if (layouts := _LAYOUTS.get(self._method)) is None:
            raise self.not_run(name, "a qweight that no config says is GPTQ's or AWQ's")
        if scheme["packing"] == "order":
            raise self.not_run(name, scheme.facts["packing"])
        if (layout := scheme["layout"] or next(iter(layouts))) not in layouts:
            raise self.not_run(name, scheme.facts["layout"])
        return layouts[layout]

    def inputs(self, scheme: Scheme) -> Quantization | None:
        """How activations meet fp8 weights, if the configs say."""
        if scheme["rounds_inputs"] is False:
            return "none"
        if scheme["inputs"] == "tokens" or self._method == "fbgemm_fp8":
            return "tokens"
        stated: Quantization | None = scheme["inputs"]
        return "power_of_two" if scheme["power_of_two"] else stated


def _configs(files: Files, config: Config) -> Iterator[Stated]:
    for part in config.parts:
        for key in QUANTIZATION_KEYS:
            if part.value.get(key):
                yield part.child(key, part.value[key])
    for file in _OWN_FILES:
        if found := files.optional_object(file):
            yield Stated(file, "", found)
