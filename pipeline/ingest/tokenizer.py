"""One kind of tokenizer for all origins: the Hub, a folder, `bytes`, or training."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import orjson
import tokenizers
import xxhash

from pipeline.errors import UserError
from pipeline.ingest.chunking import encode_in_chunks
from pipeline.ingest.hub import require_repository
from pipeline.storage import write_json, write_text

START_TOKEN = "<|endoftext|>"

_OURS = "clm_pipeline_format"  # Marks a saved folder that can be loaded without importing transformers.
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_CHOICES = "Give a Hub name, a folder that holds a tokenizer, a tokenizer.json, or `bytes`"
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
COMPANION_FILES = (*_CONFIGS, "tokenizer.json", "vocab.json", "merges.txt")


class Tokenizer:
    """Text to ids and nothing else: no special token is added, and by default none is recognised in the text."""

    def __init__(self, spec: str, roles: dict[str, str], parses_special_tokens: bool = False) -> None:
        """`spec` is a tokenizer.json. `roles` maps `eos_token`, which is the start token, and the like to tokens."""
        self.spec = spec
        self._roles = roles
        self.parses_special_tokens = parses_special_tokens

    def __getstate__(self) -> dict[str, Any]:
        """With the small facts, so that a worker need not load the vocabulary for them."""
        facts = ("spec", "_roles", "parses_special_tokens", "start_id", "vocab_size", "normalizer", "special_tokens")
        return {name: getattr(self, name) for name in facts}

    @cached_property
    def normalizer(self) -> dict[str, Any] | None:
        """As in tokenizer.json."""
        return json.loads(found.__getstate__()) if (found := self.backend.normalizer) is not None else None

    @cached_property
    def special_tokens(self) -> list[str]:
        return [token.content for token in self.backend.get_added_tokens_decoder().values() if token.special]

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.spec)
        backend.encode_special_tokens = not self.parses_special_tokens
        return backend

    @cached_property
    def start_id(self) -> int:
        return cast(int, self.backend.token_to_id(self._roles["eos_token"]))

    @cached_property
    def bos_id(self) -> int | None:
        return self.backend.token_to_id(self._roles["bos_token"]) if "bos_token" in self._roles else None

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def unknown_id(self) -> int | None:
        model = orjson.loads(self.spec)["model"]
        return self.backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    @cached_property
    def is_byte_level(self) -> bool:
        return "ByteLevel" in repr(self.backend.pre_tokenizer)

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """The bytes of text that each id stands for. A special token stands for none."""
        sizes = np.zeros(self.vocab_size, np.uint32)
        for token, number in self.backend.get_vocab().items():
            spelled = re.sub("^<0x..>$", "?", token).replace("\u2581", " ").removeprefix("##")
            starts_word = isinstance(self.backend.model, tokenizers.models.WordPiece) and spelled == token
            sizes[number] = len(token) if self.is_byte_level else len(spelled.encode()) + starts_word
        for number, added in self.backend.get_added_tokens_decoder().items():
            sizes[number] = 0 if added.special else len(added.content.encode())
        return sizes

    @cached_property
    def digest(self) -> str:
        spec = orjson.loads(self.spec)
        # Unless a special token is matched, the flags that say how to match it decide nothing.
        added = [[token["id"], token["content"]] if token["special"] else token for token in spec["added_tokens"]]
        decisive = [spec["normalizer"], spec["pre_tokenizer"], spec["model"], added, self._roles["eos_token"]]
        decisive += [spec["added_tokens"]] if self.parses_special_tokens else []
        return xxhash.xxh3_128_hexdigest(orjson.dumps(decisive, option=orjson.OPT_SORT_KEYS))

    @cached_property
    def pretrained(self) -> Any:
        """The same tokenizer as a transformers object."""
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            return AutoTokenizer.from_pretrained(folder)

    def encode(self, text: str) -> list[int]:
        return [token for chunk in self.encode_chunks(text) for token in chunk]

    def encode_chunks(self, text: str) -> Iterator[list[int]]:
        """The ids of `encode`, some at a time, in memory that doesn't grow with the text."""
        return encode_in_chunks(text, self.encode_batch)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=False)

    def save(self, folder: str | Path) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        config = {
            # The generic class takes tokenizer.json as it is. A model's own class rebuilds parts of it.
            "tokenizer_class": "PreTrainedTokenizerFast",
            **self._roles,
            "split_special_tokens": not self.parses_special_tokens,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            _OURS: 1,
        }
        write_text(folder / "tokenizer.json", self.spec)
        write_json(folder / "tokenizer_config.json", config)

    def configured(self, start_token: str | None, parse_special_tokens: bool) -> "Tokenizer":
        """With a recipe's `start_token` and `parse_special_tokens`. At their defaults they change nothing."""
        parses = parse_special_tokens or self.parses_special_tokens
        if start_token in (None, self._roles["eos_token"]):
            return Tokenizer(self.spec, self._roles, parses) if parse_special_tokens else self
        return _for_plain_text("in data.tokenizer", self.spec, self._roles, start_token).configured(None, parses)


def load_tokenizer(name: str | Path, start_token: str | None = None, parse_special_tokens: bool = False) -> Tokenizer:
    """Load `bytes`, a folder, a tokenizer.json or a Hub name."""
    return _load(name, start_token).configured(start_token, parse_special_tokens)


def _load(name: str | Path, start_token: str | None) -> Tokenizer:
    if name == "bytes":
        return bytes_tokenizer()
    folder = Path(name)
    if folder.is_file() and folder.name not in COMPANION_FILES:
        return _load_bare(folder, start_token)
    folder = folder.parent if folder.is_file() else folder
    if (folder / "setup/tokenizer.json").is_file() and not (folder / "tokenizer.json").exists():
        raise UserError(f"The tokenizer {name} is a run folder. That run's tokenizer is in {folder / 'setup'}.")
    if folder.is_dir():
        bare = [folder / file for file in ("tokenizer.json", "vocab.json") if (folder / file).exists()]
        if bare and not any((folder / file).exists() for file in _CONFIGS):
            return _load_bare(bare[0], start_token)
        return _load_ours(folder) or _load_with_transformers(str(folder), True, start_token)

    from huggingface_hub import try_to_load_from_cache

    try:
        files = [try_to_load_from_cache(str(name), file) for file in ("tokenizer.json", "tokenizer_config.json")]
    except ValueError:
        raise UserError(f"The tokenizer {name} is not a folder. {_CHOICES}.") from None
    downloaded = all(isinstance(file, str) for file in files)
    if not downloaded:
        require_repository(str(name), "tokenizer")
    return _load_with_transformers(str(name), downloaded, start_token)


def bytes_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes, and 256 is the start token."""
    # Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = map(chr, range(256, 512))
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    return _with_start_token(_byte_level(tokenizers.models.BPE(vocab, [])))


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A byte-level BPE like GPT-2's, whose last id is the start token. Too little text gives a smaller one."""
    backend = _byte_level(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size - 1, initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return _with_start_token(backend)


def _byte_level(model: tokenizers.models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _with_start_token(backend: tokenizers.Tokenizer) -> Tokenizer:
    backend.add_special_tokens([START_TOKEN])
    return Tokenizer(backend.to_str(), {"bos_token": START_TOKEN, "eos_token": START_TOKEN})


def _load_ours(folder: Path) -> Tokenizer | None:
    try:
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        spec = (folder / "tokenizer.json").read_text(encoding="utf-8")
        orjson.loads(spec)
    except (FileNotFoundError, ValueError):
        return None
    roles = {role: config[role] for role in _ROLES if config.get(role)}
    return Tokenizer(spec, roles, not config.get("split_special_tokens", True)) if _OURS in config else None


def _load_bare(file: Path, start_token: str | None) -> Tokenizer:
    """A tokenizer.json, or GPT-2's kind of vocab.json and merges.txt, with no config to say which token is the EOS."""
    try:
        if file.name == "vocab.json":
            vocab, merges = tokenizers.models.BPE.read_file(str(file), str(file.with_name("merges.txt")))
            if "\u0120" not in vocab:  # a space
                raise ValueError("it is not a byte-level BPE, so it needs a tokenizer.json")
            backend = _byte_level(tokenizers.models.BPE(vocab, merges))
            unreachable = vocab.keys() - map("".join, merges)
            backend.add_special_tokens(sorted(token for token in unreachable if len(token) > 1))
        else:
            backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # `tokenizers` raises plain exceptions.
        raise UserError(f"No tokenizer could be loaded from {file} ({error}). {_CHOICES}.") from None
    usual = [token for token in (START_TOKEN, "</s>") if backend.token_to_id(token) is not None]
    return _for_plain_text(str(file), backend.to_str(), {"eos_token": usual[0]} if len(usual) == 1 else {}, start_token)


def _load_with_transformers(name: str, local: bool, start_token: str | None) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(name, local_files_only=local, trust_remote_code=False)
        spec = orjson.loads(loaded.backend_tokenizer.to_str())
    except Exception as error:  # `tokenizers` raises plain exceptions, and transformers many kinds.
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"No fast tokenizer could be loaded from {name} ({reason}). {_CHOICES}.") from None
    if len(loaded) <= len(spec["added_tokens"]):
        # Given a config.json alone, transformers 5 builds a tokenizer with no vocabulary.
        raise UserError(f"{name} has no tokenizer files. {_CHOICES}.")
    roles = {role: str(token) for role in _ROLES if (token := loaded.special_tokens_map.get(role))}
    return _for_plain_text(name, loaded.backend_tokenizer.to_str(), roles, start_token)


def _for_plain_text(name: str, original: str, roles: dict[str, str], start_token: str | None) -> Tokenizer:
    """Settle the start token, and take out whatever would add, drop or randomise tokens."""
    backend, start = (
        tokenizers.Tokenizer.from_str(original),
        start_token or roles.get("eos_token") or roles.get("bos_token"),
    )
    added = backend.get_added_tokens_decoder()
    if start is None or (start_id := backend.token_to_id(start)) is None:
        problem = f"has no token {start!r}" if start else "has neither an EOS nor a BOS token to start documents with"
        some = ", ".join([repr(token.content) for token in added.values() if token.special][:8])
        remedy = "Set data.start_token to one of its tokens" + f", such as {some}" * bool(some)
        raise UserError(f"The tokenizer {name} {problem}. {remedy}.")
    if start_id not in added:  # as transformers will, once it is saved as the EOS
        backend.add_special_tokens([start])
    spec = orjson.loads(original if start_id in added else backend.to_str())
    spec.update(truncation=None, padding=None, post_processor=None)
    for token in spec["added_tokens"]:
        token["special"] |= token["content"] == start
    if spec["model"]["type"] == "BPE":
        spec["model"]["dropout"] = None
    if spec["model"]["type"] == "Unigram":
        # These list special tokens as pieces with the best score. With the worst, any other spelling wins.
        special = {token["content"] for token in spec["added_tokens"] if token["special"]}
        pieces = spec["model"]["vocab"]
        spec["model"]["vocab"] = [[piece, -1000.0 if piece in special else score] for piece, score in pieces]
    return Tokenizer(orjson.dumps(spec).decode(), {**roles, "eos_token": start})
