"""Models that earlier releases exported."""

from pathlib import Path

_CHAT_SENTENCE = b"It is a chat model: it was trained to write the assistant's turns"


def card_says_chat_model(name: str | None) -> bool:
    """A model that was tuned with its base's own template was once exported without the token that ends a turn."""
    card = Path(name, "README.md") if name else None
    return card is not None and card.is_file() and _CHAT_SENTENCE in card.read_bytes()
