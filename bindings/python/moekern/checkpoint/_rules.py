"""Reads a quantisation config by a table with a rule for each key. A key without one is refused.

A null states nothing, so no rule sees it.
"""

import dataclasses
import functools
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._errors import Error, Status

NOT_RUN = object()  # the meaning of a value that moekern has no format for
_EXPERTS_CLASS = re.compile("linear|expert|moe|mlp", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Fact:
    """A key that is followed. `read` gives what its value means, or None if it tells nothing."""

    name: str
    read: Callable[[Any], object]


@dataclasses.dataclass(frozen=True)
class Refused:
    """A key that asks for `what`, unless it is false, empty or one of `unless`."""

    what: str
    unless: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Section:
    """An object of further keys. Of a list of them, the first states the facts."""

    keys: "Table"
    others_harmless: bool = False


@dataclasses.dataclass(frozen=True)
class Overrides:
    """Objects by name, each with facts for some modules only.

    `targets` lists those from the name and the object: module names, classes, "re:" and a pattern,
    or "*". A `complete` one has 16-bit inputs unless it says otherwise.
    """

    keys: "Table"
    targets: Callable[[str, dict[str, Any]], list[str]]
    complete: bool = False
    named: bool = True  # else the key's value is the one object


Rule = Fact | Refused | Section | Overrides
Table = Mapping[str, Rule | tuple[Rule, ...]]
HARMLESS: tuple[Rule, ...] = ()


@dataclasses.dataclass(frozen=True)
class Stated:
    file: str
    path: str
    value: Any
    meaning: Any = None

    def __str__(self) -> str:
        return f"{self.file} has {self.path} {reprlib.repr(self.value)}"

    def child(self, key: object, value: object) -> "Stated":
        return Stated(self.file, f"{self.path}.{key}".removeprefix("."), value)

    def items(self) -> dict[str, Any]:
        if not isinstance(self.value, dict):
            raise Error(f"{self}; it must be an object")
        return self.value


Facts = dict[str, Stated]


def add(facts: Facts, name: str, stated: Stated) -> None:
    if (earlier := facts.setdefault(name, stated)).meaning != stated.meaning:
        raise Error(f"{earlier}, but {stated}; they must agree")


@dataclasses.dataclass
class _Override:
    stated: Stated
    rule: Overrides

    @functools.cached_property
    def facts(self) -> Facts:
        facts = Source(self.stated, self.rule.keys).overall
        if self.rule.complete:
            facts.setdefault("rounds_inputs", dataclasses.replace(self.stated, meaning=False))
        return facts


class Source:
    """One config's facts: those of the whole model, and those that override them."""

    def __init__(self, config: Stated, keys: Table) -> None:
        self.overall: Facts = {}
        self.overrides: dict[str, Facts] = {}  # the distinct ones, which are few among many
        self._complete: list[_Override] = []
        self._names: dict[str, list[_Override]] = {}
        self._patterns: list[tuple[re.Pattern[str], _Override]] = []
        self._classes: list[_Override] = []
        self._wildcards: list[_Override] = []
        self._walk(config, Section(keys), self.overall)

    def override(self, module: str, fits: Callable[[Facts], bool]) -> Facts:
        for each in self._matching(module):
            if fits(each.facts):
                return each.facts
        # Targets are the modules' names in memory, which saving may have changed.
        fitting = [each.facts for each in self._complete if fits(each.facts)]
        return fitting[0] if len(fitting) == 1 else {}

    def _matching(self, module: str) -> Iterator[_Override]:
        steps = module.split(".")
        for length in range(len(steps), 0, -1):
            yield from self._names.get(".".join(steps[:length]), ())
        yield from (each for pattern, each in self._patterns if pattern.match(module))
        yield from self._classes + self._wildcards

    def _walk(self, config: Stated, section: Section, facts: Facts) -> None:
        values = config.items()
        for key in sorted(values, key=lambda key: key != "quant_method"):  # it explains the rest
            if values[key] is None or (section.others_harmless and key not in section.keys):
                continue
            stated = config.child(key, values[key])
            if (rules := section.keys.get(key)) is None:
                raise unknown(stated)
            for rule in rules if isinstance(rules, tuple) else (rules,):
                self._apply(rule, stated, facts)

    def _apply(self, rule: Rule, stated: Stated, facts: Facts) -> None:
        match rule:
            case Fact(name, read):
                try:
                    meaning = read(stated.value)
                except ValueError as wanted:
                    raise Error(f"{stated}; it must be {wanted}") from None
                if meaning is not None:
                    add(facts, name, dataclasses.replace(stated, meaning=meaning))
            case Refused(what, unless):
                if stated.value and str(stated.value).lower() not in unless:
                    raise Error(f"{stated}; moekern does not run {what}", Status.UNSUPPORTED)
            case Section() if isinstance(stated.value, list):
                for index, value in enumerate(stated.value):
                    self._walk(stated.child(index, value), rule, {} if index else facts)
            case Section():
                self._walk(stated, rule, facts)
            case Overrides(named=True):
                for name, value in stated.items().items():
                    self._add(stated.path, name, _Override(stated.child(name, value or {}), rule))
            case Overrides():
                self._add(stated.path, "", _Override(stated, rule))

    def _add(self, path: str, name: str, override: _Override) -> None:
        stated, rule = override.stated, override.rule
        if (content := f"{path} {stated.value!r}") not in self.overrides:
            self.overrides[content] = override.facts
        if rule.complete:
            self._complete.append(override)
        for target in rule.targets(name, stated.value):
            if target.startswith("re:"):
                self._patterns.append((_compiled(stated, target), override))
            elif target == "*":
                self._wildcards.append(override)
            elif not target.isidentifier():
                self._names.setdefault(target, []).append(override)
            elif _EXPERTS_CLASS.search(target):
                self._classes.append(override)


def unknown(stated: Stated) -> Error:
    return Error(
        f"{stated}, a key that moekern does not know; if it has no effect on the MoE layers at "
        "inference, remove it",
        Status.UNSUPPORTED,
    )


def _compiled(stated: Stated, target: str) -> re.Pattern[str]:
    try:
        return re.compile(target.removeprefix("re:"))
    except re.error as reason:
        found = f"{stated.file}'s {stated.path} has the target {target!r}"
        raise Error(f"{found}; it is no pattern: {reason}") from None
