"""The zero points of four-bit integers, where the config and the tensor both have a say."""

import dataclasses

import torch

from .._errors import Error
from .._packed import Encoding
from ._matrices import Part, cell_counts
from ._rules import Stated
from ._stored import Stored

IN_WORD = 8
_SEVENS, _EIGHTS = 0x77777777, 0x88888888 - 2**32


def symmetric_word(encoding: str) -> int:
    """A word of zero points that are all 8, as this encoding stores it."""
    return _SEVENS if encoding == "gptq" else _EIGHTS


def read(
    stored: Stored, word: str, encoding: Encoding, group: int, symmetric: Stated | None
) -> Part:
    """Symmetric means 8. GPTQ's files store that as 7 or as 8, whichever version they claim."""
    cell, is_symmetric = (IN_WORD, group), symmetric and symmetric.meaning
    eights = torch.tensor(symmetric_word(encoding), dtype=torch.int32)
    part = None
    if not is_symmetric or stored.find(word):
        part = stored.part(stored.require(word), [torch.int32], cell)
    if part is None or (is_symmetric and not stored.tensors.has_values):
        return Part("", eights.expand(cell_counts(stored.shape, cell)), cell)
    if not stored.tensors.has_values:
        return part
    if is_symmetric is not False:
        words = (_SEVENS, _EIGHTS) if encoding.startswith("gptq") else (_EIGHTS,)
        if any((part.data == each).all() for each in words):
            return dataclasses.replace(part, data=eights.expand_as(part.data))
        if is_symmetric:
            raise Error(f"{symmetric}, so every zero point is 8, but {part.name} has others")
    if encoding == "gptq" and _is_overwritten(part.data):
        raise Error(
            f"{part.name} has lost zero points: AutoGPTQ's packer overwrites those that follow a 0 "
            "in a word; quantise with sym true, or with GPTQModel"
        )
    return part


def _is_overwritten(words: torch.Tensor) -> bool:
    """A 0 is stored as 15. That packer then fills the rest of the word with 15s, without fail."""
    fifteens = (words[..., None] >> 4 * torch.arange(IN_WORD, dtype=torch.int32)) & 15 == 15
    followers = fifteens[..., 1:][fifteens[..., :-1]]
    return bool(len(followers) and followers.all())
