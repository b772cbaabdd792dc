"""The prompt with which a model fills the gap between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pipeline.errors import UserError
from pipeline.model.loading import LoadedModel
from pipeline.tokenization.fim_markers import FimMarkers
from pipeline.tokenization.tokenizer import Tokenizer

# Models that were trained on whole repositories may end a middle with one of these.
_ENDS_OF_A_FILE = ("<file_sep>", "<|file_sep|>", "<|file_separator|>", "<|fim_pad|>")


@dataclass(frozen=True)
class Gap:
    markers: FimMarkers
    opening: list[int]
    """The start token, or nothing."""
    prefix: list[int]
    suffix: list[int]
    end_ids: list[int]

    @classmethod
    def between(cls, prefix: str, suffix: str, loaded: LoadedModel, tokenizer: Tokenizer, start_token: bool) -> Self:
        """`tokenizer` is the model's, and may parse special tokens."""
        markers = tokenizer.fim_markers
        if markers is None:
            raise UserError(
                f"{loaded.description} has no markers for fill-in-the-middle. Leave out --suffix, or train it on a "
                "source that has `fim: 0.5`."
            )
        opening = [tokenizer.start_id] if start_token or tokenizer.always_starts else []
        ends = [*tokenizer.stop_ids, markers.end, markers.prefix, markers.suffix, markers.middle]
        ends += map(tokenizer.backend.token_to_id, _ENDS_OF_A_FILE)
        end_ids = [token for token in ends if token is not None]
        return cls(markers, opening, tokenizer.encode(prefix), _encode_mid_text(tokenizer, suffix), end_ids)

    def prompt(self, written: Sequence[int] = (), most_tokens: int | None = None) -> list[int]:
        """What has been `written` joins the prefix. If it is too long, the text furthest from the gap is left out."""
        prefix, suffix = [*self.prefix, *written], self.suffix
        if most_tokens is not None:
            room = max(0, most_tokens - len(self.opening) - len(self.markers.prompt([], [])))
            suffix = suffix[: max(room // 2, room - len(prefix))]
            prefix = prefix[max(0, len(prefix) + len(suffix) - room) :]
        return self.opening + self.markers.prompt(prefix, suffix)


def _encode_mid_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """SentencePiece puts a space before a text's first word, which a suffix doesn't have in training."""
    if not tokenizer.is_byte_level:
        lead, whole = tokenizer.encode("\n"), tokenizer.encode(f"\n{text}")
        if whole[: len(lead)] == lead:
            return whole[len(lead) :]
    return tokenizer.encode(text)
