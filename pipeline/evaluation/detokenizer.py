"""Which text each token adds. A token can end in the middle of a character, and its text can depend on the last."""

from collections.abc import Sequence

from pipeline.tokenization.tokenizer import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Turns tokens into text one at a time. The pieces, joined, are what decoding all of them at once gives."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        # Decoded along with the new tokens, because SentencePiece drops the space from the first word that it decodes.
        self._spelled = list(before)
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        """The text that `token` completes: empty while a character lacks some of its bytes."""
        self._waiting.append(token)
        return "" if self._pending().endswith(INCOMPLETE) else self.flush()

    def flush(self) -> str:
        text = self._pending()
        if text:
            self._spelled, self._waiting = self._waiting, []
        return text

    def _pending(self) -> str:
        return self._decode(self._spelled + self._waiting)[len(self._decode(self._spelled)) :]


class StopFinder:
    """Passes text on up to the first stop string. What may turn out to begin one is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def add(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        if self.found:
            return ""
        text = self._held + piece
        places = [text.index(stop) for stop in self._stops if stop in text]
        if places:
            self.found, self._held = True, ""
            return text[: min(places)]
        beginnings = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = next(beginnings, len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
