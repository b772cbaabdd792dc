"""The recipe's tokenizer, kept in the cache so that it is downloaded, converted or trained only once."""

import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline.console import say, size
from pipeline.ingest.cache import Cache, exists, key_of, publish
from pipeline.ingest.chunking import CHUNK_CHARACTERS
from pipeline.ingest.documents import read_head
from pipeline.ingest.files import InputFile
from pipeline.ingest.inputs import Input
from pipeline.ingest.tokenizer import COMPANION_FILES, Tokenizer, load_tokenizer, train_tokenizer
from pipeline.recipe.schema import DataSettings, TrainedTokenizer

_FORMAT = 1


def by_digest(digest: str | None, cache: Cache) -> Tokenizer | None:
    return load_tokenizer(cache.tokenizers / digest) if _is_kept(digest, cache) and digest else None


@dataclass(frozen=True)
class Choice:
    """The keys of `data` that decide the tokenizer."""

    origin: str | TrainedTokenizer
    start_token: str | None = None
    parse_special_tokens: bool = False

    @classmethod
    def of(cls, data: DataSettings) -> "Choice":
        return cls(data.tokenizer, data.start_token, data.parse_special_tokens)

    @property
    def options(self) -> list:
        """None at their defaults, so that keys from before they existed stay valid."""
        return [self.start_token, self.parse_special_tokens] if self.start_token or self.parse_special_tokens else []


def cached_tokenizer(choice: Choice, inputs: list[Input], cache: Cache) -> Tokenizer | None:
    if choice.origin == "bytes":
        return load_tokenizer("bytes", *choice.options)
    return by_digest(cache.recall(_key(choice, inputs)), cache)


def obtain_tokenizer(choice: Choice, inputs: list[Input], cache: Cache) -> Tokenizer:
    """`inputs` are what to train on, if `choice` asks for that."""
    if choice.origin == "bytes":
        return load_tokenizer("bytes", *choice.options)

    def make() -> str:
        if isinstance(choice.origin, str):
            tokenizer = load_tokenizer(choice.origin, *choice.options)
        else:
            tokenizer = _train(choice.origin, inputs).configured(choice.start_token, choice.parse_special_tokens)
        draft = cache.tokenizers / f".{uuid.uuid4().hex}"
        tokenizer.save(draft)
        publish(draft, cache.tokenizers / tokenizer.digest)
        shutil.rmtree(draft, ignore_errors=True)
        return tokenizer.digest

    digest = cache.once(_key(choice, inputs), make, lambda digest: _is_kept(digest, cache))
    return load_tokenizer(cache.tokenizers / digest)


def named_tokenizer(
    name: str, cache_dir: str | None, start_token: str | None = None, parse_special_tokens: bool = False
) -> Tokenizer:
    """One that needs no training, by way of the cache, so that a prepared recipe needs no network."""
    return obtain_tokenizer(Choice(name, start_token, parse_special_tokens), [], Cache(cache_dir))


def _is_kept(digest: str | None, cache: Cache) -> bool:
    return digest is not None and exists(cache.tokenizers / digest, below=cache.root)


def _key(choice: Choice, inputs: list[Input]) -> str:
    origin: list = [choice.origin]
    if isinstance(choice.origin, TrainedTokenizer):
        origin = [choice.origin.model_dump(), [entry.key for entry in inputs]]
    elif (path := Path(choice.origin)).exists():
        paths = sorted(path.iterdir()) if path.is_dir() else [path, *map(path.with_name, COMPANION_FILES)]
        origin = [[[file.location, file.size, file.changed] for file in map(InputFile.at, filter(Path.is_file, paths))]]
    return key_of(["tokenizer", _FORMAT, *origin, *choice.options])


def _train(choice: TrainedTokenizer, inputs: list[Input]) -> Tokenizer:
    say(f"Training a tokenizer of {choice.train:,} tokens on up to {size(choice.sample_bytes)} of text.")
    tokenizer = train_tokenizer(_sample(inputs, max(1, choice.sample_bytes // len(inputs))), choice.train)
    if tokenizer.vocab_size < choice.train:
        say(f"The text is too short to fill the vocabulary, which has only {tokenizer.vocab_size:,} entries.")
    return tokenizer


def _sample(inputs: list[Input], bytes_each: int) -> Iterator[str]:
    """In chunks, which bounds the trainer's memory and shares one long document among its threads."""
    for entry in inputs:
        for text in read_head(entry.source, entry.files, min(bytes_each, entry.source.max_tokens or bytes_each)):
            for start in range(0, len(text), CHUNK_CHARACTERS):
                yield text[start : start + CHUNK_CHARACTERS]
