"""The fastest way to a tokenizer's ids. Whichever engine runs, the ids are those of `tokenizers`."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import compress, pairwise
from operator import not_
from typing import Any, Literal

import numpy as np
import orjson

from pipeline.tokenization.chunking import CHUNK_CHARACTERS
from pipeline.tokenization.tokenizer import Tokenizer, bytes_tokenizer

Engine = Literal["bytes", "gigatoken", "tokenizers"]

# gigatoken 0.10 remembers every word that it has seen, without limit, so it is rebuilt after this much text.
_BYTES_PER_GIGATOKEN = 128_000_000

# gigatoken 0.10 knows the letters that Unicode 17 added, and tokenizers 0.23 doesn't, so they find different words.
# These patterns cover them in UTF-8. Each is tried only on text that has its first byte, which is quick to rule out.
_NEW_LETTERS = {
    0xE0: re.compile(rb"\xe0(?:\xa2\x8f|[\xb1\xb3]\x9c)"),
    0xEA: re.compile(rb"\xea\x9f"),
    0xF0: re.compile(rb"\xf0[\x90\x91\x96\x98\x9e\xab\xac\xb2\xb3]"),
}

_NFC = ({"type": "NFC"}, {"type": "Sequence", "normalizers": [{"type": "NFC"}]})

# What tokenizers tend to disagree on, in case the corpus has none of it near its start.
_AWKWARD = (
    "It's  I'LL don't   1234567 3.14 x\t\ty \n\n z\r\n \x00\x1c\x7f\x85\xa0\u2003\u2028\u200b\ufeff ",
    " leading, trailing  ",
    "cafe\u0301 a\u1ac1\u0323",
    "caf\xe9 \ufb01 \u0130\xdf \u4e2d\u6587\u3002\uff21 \u0e20\u0e32\u0e29\u0e32 \u0939\u093f \u0661\xb2",
    "\U0001f469\u200d\U0001f4bb \U00020000 \U0010ffff \u2581 " + "=" * 300 + " " * 70 + "a" * 300,
)


@dataclass(frozen=True)
class Trial:
    engine: Engine
    description: str
    tokens_per_byte: float


def try_engines(tokenizer: Tokenizer, sample: list[str]) -> Trial:
    """Choose the fastest engine that agrees with `tokenizers` on some of the corpus."""
    expected = tokenizer.encode_batch(sample)
    tokens_per_byte = sum(len(ids) + 1 for ids in expected) / max(1, len("".join(sample).encode()))
    if tokenizer.digest == bytes_tokenizer().digest:
        return Trial("bytes", "one token for each byte", tokens_per_byte)
    added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
    probes = [*_AWKWARD, " ".join(added), "a".join(added)]
    try:
        fast = shared_encoder(tokenizer, "gigatoken", threads=1)
        ids = [found.tolist() for found in fast.encode([text.encode() for text in (*probes, *sample)])]
    except Exception:  # It refuses in several ways, all of which mean the same here.
        return Trial("tokenizers", "tokenizers (gigatoken can't load this tokenizer)", tokens_per_byte)
    if ids != tokenizer.encode_batch(probes) + expected:
        return Trial("tokenizers", "tokenizers (gigatoken disagrees with it on a sample)", tokens_per_byte)
    return Trial("gigatoken", "gigatoken", tokens_per_byte)


class Encoder:
    def __init__(self, tokenizer: Tokenizer, engine: Engine, threads: int) -> None:
        self._tokenizer, self._engine, self.threads = tokenizer, engine, threads
        self._composes = engine == "gigatoken" and tokenizer.normalizer in _NFC
        lacking = bytes(_lacking_bytes(tokenizer).values()) if engine == "gigatoken" else b""
        self._lacking_byte = re.compile(b"[%s]" % re.escape(lacking)) if lacking else None
        self._gigatoken: Any = None
        self._bytes_seen = 0

    def encode(self, texts: list[bytes]) -> list[np.ndarray]:
        if self._engine == "bytes":
            return [np.frombuffer(text, np.uint8) for text in texts]
        if self._engine == "tokenizers":
            return self._with_tokenizers(texts)
        disputed = [not text.isascii() and self._is_disputed(text) for text in texts]
        if self._lacking_byte:
            disputed = list(map(any, zip(disputed, map(self._lacking_byte.search, texts), strict=True)))
        if not any(disputed):
            return self._with_gigatoken(texts)
        slow = iter(self._with_tokenizers(list(compress(texts, disputed))))
        fast = iter(self._with_gigatoken(list(compress(texts, map(not_, disputed)))))
        return [next(slow if is_disputed else fast) for is_disputed in disputed]

    def _is_disputed(self, text: bytes) -> bool:
        """The two know different versions of Unicode. Text that is NFC already is so in any earlier one."""
        if any(byte in text and letters.search(text) for byte, letters in _NEW_LETTERS.items()):
            return True
        return self._composes and not unicodedata.is_normalized("NFC", text.decode())

    def _with_gigatoken(self, texts: list[bytes]) -> list[np.ndarray]:
        if self._gigatoken is None or self._bytes_seen > _BYTES_PER_GIGATOKEN:
            self._gigatoken = None
            self._gigatoken, self._bytes_seen = _load_gigatoken(self._tokenizer), 0
        self._bytes_seen += sum(map(len, texts))
        if self.threads == 1 or not texts:
            return list(map(self._gigatoken.encode, texts))
        rows = self._gigatoken.encode_batch(texts, parallel=True).layout
        tokens, offsets = rows.content.data, rows.offsets.data.tolist()
        return [tokens[start:stop] for start, stop in pairwise(offsets)]

    def _with_tokenizers(self, texts: list[bytes]) -> list[np.ndarray]:
        short = iter(self._tokenizer.encode_batch([text.decode() for text in texts if len(text) <= CHUNK_CHARACTERS]))
        return [
            np.array(next(short), np.uint32)
            if len(text) <= CHUNK_CHARACTERS
            else np.concatenate([np.array(ids, np.uint32) for ids in self._tokenizer.encode_chunks(text.decode())])
            for text in texts
        ]


_shared: dict[tuple[str, Engine, int], Encoder] = {}


def shared_encoder(tokenizer: Tokenizer, engine: Engine, threads: int) -> Encoder:
    """The same one for task after task, since loading gigatoken takes a moment and it remembers the words it meets."""
    key = tokenizer.digest, engine, threads
    if key not in _shared:
        _shared.clear()
        _shared[key] = Encoder(tokenizer, engine, threads)
    return _shared[key]


def _load_gigatoken(tokenizer: Tokenizer) -> Any:
    import gigatoken

    # It has no switch for reading special tokens as text, so it isn't told of them.
    spec = orjson.loads(tokenizer.spec)
    if not tokenizer.parses_special_tokens:
        spec["added_tokens"] = [token for token in spec["added_tokens"] if not token["special"]]
    if spec["normalizer"] in _NFC:  # It is only given text that is NFC already.
        spec["normalizer"] = None
    # It needs a token for every byte, which SmolLM2 doesn't have. It is given no text with the others.
    for number, spelling in enumerate(_lacking_bytes(tokenizer), tokenizer.vocab_size):
        spec["model"]["vocab"][spelling] = number
    return gigatoken.Tokenizer.from_json(orjson.dumps(spec)).backend


def _lacking_bytes(tokenizer: Tokenizer) -> dict[str, int]:
    """Those for which a byte-level tokenizer has no token, by how it would spell them."""
    alphabet = bytes_tokenizer().backend.get_vocab(with_added_tokens=False) if tokenizer.is_byte_level else {}
    return {spelling: byte for spelling, byte in alphabet.items() if tokenizer.backend.token_to_id(spelling) is None}
