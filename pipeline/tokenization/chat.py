"""From a conversation to token ids, and which of them have labels."""

import re
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import orjson

from pipeline.tokenization.encoder import Encoder, Engine
from pipeline.tokenization.templates.answers import Exchange, exchange_at, sequences_of
from pipeline.tokenization.templates.chat import END_THINK, THINK, Chat, Message, with_texts_changed
from pipeline.tokenization.templates.completeness import Completeness
from pipeline.tokenization.templates.template import any_of
from pipeline.tokenization.tokenizer import Tokenizer

MOST_CHARACTERS = 2**26
"""Of all of one conversation's renderings. Each answer has its own, so a long conversation's grow with its square."""

# While the template runs, a special token that a message spells has these after its first character. Unicode keeps
# them for a program's own use. The second form is what a template makes of them if it writes JSON in ASCII.
_DISGUISE = "\ufdd0\ufdd1"
_ANY_DISGUISE = re.compile(rf"{_DISGUISE}|\\ufdd0\\ufdd1")


class EncodedChat(NamedTuple):
    sequences: list[list[np.ndarray]]
    """Each training sequence as runs of ids that are in turn given and learned, beginning with one that is given."""
    answers: int
    """How many of those to be learned it has. It lacks the last ones of a conversation that is past the limit."""


class ChatEncoder:
    """Text in a message that spells a special token stays text."""

    def __init__(self, tokenizer: Tokenizer, engine: Engine) -> None:
        self._tokenizer, self._template = tokenizer, tokenizer.template
        self._completeness = Completeness(self._template)
        self._encoder = Encoder(tokenizer.parsing_special_tokens, engine, threads=1)
        self._plain = replace(tokenizer, parses_special_tokens=False)
        self._special = any_of(tokenizer.special_tokens)
        self._special_in_json = any_of(orjson.dumps(token)[1:-1].decode() for token in tokenizer.special_tokens)
        self._adds_space = tokenizer.token_bytes[tokenizer.encode("a")].sum() != 1
        """SentencePiece's tokenizers put one before a text, so a part of a text can't be tokenized alone."""

    def prompt(self, chat: Chat) -> list[int]:
        """The ids of the conversation and the generation prompt."""
        text = self._template.render(self._prepared(chat), add_generation_prompt=True)
        return self._encode([text])[0].tolist()

    def encode(self, chat: Chat) -> EncodedChat:
        chat, exchanges, room = self._prepared(chat), list[Exchange](), MOST_CHARACTERS
        for index in chat.learned:
            exchanges.append(exchange_at(self._template, chat, index))
            room -= len(exchanges[-1].prompt)
            if room < 0:
                chat = replace(chat, messages=chat.messages[: index + 1], learned=chat.learned[: len(exchanges)])
                break
        self._completeness.check(chat, exchanges)
        return EncodedChat(list(map(self._runs, sequences_of(exchanges))), len(exchanges))

    def _prepared(self, chat: Chat) -> Chat:
        chat = self._template.adapted(chat)
        if not self._special_in_json.search(orjson.dumps([chat.messages, chat.tools, chat.variables]).decode()):
            return chat
        tools, variables = with_texts_changed([chat.tools, chat.variables], self._disguised, keys_too=True)
        return Chat(list(map(self._disguised_message, chat.messages)), chat.learned, tools, variables)

    def _disguised_message(self, message: Message) -> Message:
        """The tags around an answer's reasoning are meant as tokens, if they are any, and templates look for them."""
        meant = (THINK, END_THINK) if message["role"] == "assistant" else ()
        return with_texts_changed(message, partial(self._disguised, meant=meant), keys_too=True)

    def _disguised(self, text: str, meant: tuple[str, ...] = ()) -> str:
        return self._special.sub(lambda m: m[0] if m[0] in meant else m[0][0] + _DISGUISE + m[0][1:], text)

    def _runs(self, texts: list[str]) -> list[np.ndarray]:
        """No token reaches from a prompt into its answer, since in use the prompt is tokenized by itself.

        What follows an answer is tokenized behind the token that ended it, which may swallow white space.
        """
        stops = ["", *(self._stop_token(answer) for answer in texts[1::2])]
        given = [stop + text for stop, text in zip(stops, texts[::2], strict=True)]
        answers = texts[1::2]
        if self._adds_space:
            answers = [prompt + answer for prompt, answer in zip(given, answers, strict=False)]
        ids = self._encode([*given, *answers])
        runs: list[np.ndarray] = []
        for number, answer in enumerate(ids[len(given) :]):
            prompt = ids[number]
            if self._adds_space:
                prompt, answer = np.split(answer, [_shared_length(prompt, answer)])
            runs += [prompt[bool(number) :], answer]
        return [*runs, ids[len(given) - 1][1:]]

    def _stop_token(self, answer: str) -> str:
        return max((token for token in self._template.stop_tokens if answer.endswith(token)), key=len)

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._encoder.encode([text.encode() for text in texts])
        return [
            self._encode_disguised(text) if _DISGUISE in text or "\\ufdd0" in text else ids
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def _encode_disguised(self, text: str) -> np.ndarray:
        """The template's special tokens are found first, and what lies between them is plain text."""
        backend = self._tokenizer.parsing_special_tokens.backend
        whole, special = backend.encode(text, add_special_tokens=False), set(self._tokenizer.special_tokens)
        ids, start = list[int](), 0
        for token, (stop, next_start) in zip(whole.ids, whole.offsets, strict=True):
            if backend.id_to_token(token) in special:
                ids += [*self._plain.encode(_ANY_DISGUISE.sub("", text[start:stop])), token]
                start = next_start
        return np.array(ids + self._plain.encode(_ANY_DISGUISE.sub("", text[start:])), np.uint32)


def _shared_length(prompt: np.ndarray, whole: np.ndarray) -> int:
    length = min(len(prompt), len(whole) - 1)
    differences = np.flatnonzero(prompt[:length] != whole[:length])
    return int(differences[0]) if len(differences) else length


chat_encoder = lru_cache(maxsize=2)(ChatEncoder)
