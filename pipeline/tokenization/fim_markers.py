"""The special tokens that mark the parts of a fill-in-the-middle document, as each family of models spells them."""

from collections.abc import Sequence
from dataclasses import dataclass

import tokenizers

OUR_MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")


@dataclass(frozen=True)
class _Spelling:
    prefix: str
    suffix: str
    middle: str | None
    end: str | None = None
    suffix_first: bool = False


# Ours come first, so a model that we trained with them keeps them.
_SPELLINGS = (
    _Spelling(*OUR_MARKERS),  # also Qwen and CodeGemma
    _Spelling("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite Code and Stable Code
    _Spelling("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Spelling("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    _Spelling("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>", end="\u2581<EOT>"),  # Code Llama
    _Spelling("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Spelling("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    _Spelling("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
)


@dataclass(frozen=True)
class FimMarkers:
    """The ids that come before each part."""

    prefix: int
    suffix: int
    middle: int | None
    """None where the middle follows the prefix directly."""
    end: int | None = None
    """What comes after the middle, if that is not what ends any other document."""
    suffix_first: bool = False

    def prompt(self, prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
        """All that comes before the middle."""
        first, second = [self.prefix, *prefix], [self.suffix, *suffix]
        ids = second + first if self.suffix_first else first + second
        return ids if self.middle is None else [*ids, self.middle]


def find_markers(backend: tokenizers.Tokenizer) -> FimMarkers | None:
    for spelling in _SPELLINGS:
        tokens = (spelling.prefix, spelling.suffix, spelling.middle, spelling.end)
        prefix, suffix, middle, end = (backend.token_to_id(token) if token else None for token in tokens)
        if prefix is not None and suffix is not None and (middle is not None or spelling.middle is None):
            return FimMarkers(prefix, suffix, middle, end, spelling.suffix_first)
    return None


def missing_markers(backend: tokenizers.Tokenizer) -> list[str]:
    """What has to be added to it for fill-in-the-middle."""
    return [] if find_markers(backend) else list(OUR_MARKERS)
