import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, GPT2Config, PreTrainedTokenizerFast

from pipeline.data.corpus import prepare
from pipeline.errors import UserError
from pipeline.tokenization import encoder
from pipeline.tokenization.chunking import encode_in_chunks
from pipeline.tokenization.tokenizer import load_tokenizer, train_tokenizer
from tests.data.corpora import jsonl, prepared, sentences, settings, tokens_in, write

GPT2 = "openai-community/gpt2"
TEXTS = ["Hello, world . It's  caf\xe9\n\n\t\U0001f600\x00 ", "a<|endoftext|>b </s> <s>", *sentences(20)]
BYTES = load_tokenizer("bytes")
TRAINED = train_tokenizer(sentences(300), 600)


def saved(backend: tokenizers.Tokenizer, folder: str = "theirs", **roles) -> str:
    PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    return folder


def word_level(words: list[str]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, words[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return backend


def llama_like() -> tokenizers.Tokenizer:
    """It marks the start of the text, and its tokens may span words."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [tokenizers.normalizers.Prepend("\u2581"), tokenizers.normalizers.Replace(" ", "\u2581")]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, special_tokens=["<s>"], show_progress=False)
    backend.train_from_iterator(sentences(300), trainer)
    return backend


@given(st.text())
def test_bytes_are_their_own_ids(text):
    assert BYTES.encode(text) == list(text.encode())
    assert BYTES.decode(text.encode()) == text


def test_the_start_token_is_the_last_id():
    assert (BYTES.start_id, BYTES.vocab_size, TRAINED.start_id, TRAINED.vocab_size) == (256, 257, 599, 600)


def test_training_is_repeatable_and_loses_no_text():
    assert train_tokenizer(sentences(300), 600).digest == TRAINED.digest != BYTES.digest
    assert [TRAINED.decode(TRAINED.encode(text)) for text in TEXTS] == TEXTS


@pytest.mark.parametrize("name", ["bytes", "trained", pytest.param(GPT2, marks=pytest.mark.slow)])
def test_stock_transformers_loads_a_saved_tokenizer_and_gives_the_same_ids(name):
    tokenizer = TRAINED if name == "trained" else load_tokenizer(name)
    tokenizer.save("model")
    GPT2Config().save_pretrained("model")
    stock = AutoTokenizer.from_pretrained("model")
    assert stock(TEXTS, split_special_tokens=True)["input_ids"] == [tokenizer.encode(text) for text in TEXTS]
    assert stock("Hi" + stock.eos_token)["input_ids"] == [*tokenizer.encode("Hi"), tokenizer.start_id]
    assert stock.batch_decode(stock(TEXTS)["input_ids"]) == TEXTS
    assert (stock.eos_token_id, len(stock)) == (tokenizer.start_id, tokenizer.vocab_size)
    assert load_tokenizer("model").digest == pickle.loads(pickle.dumps(tokenizer)).digest == tokenizer.digest


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, "FacebookAI/roberta-base"])
def test_hub_tokenizers_give_their_own_ids_and_read_special_tokens_as_text(name):
    stock, ours = AutoTokenizer.from_pretrained(name), load_tokenizer(name)
    stream = prepared(write("a.jsonl", jsonl(TEXTS)), tokenizer=name).train
    end = [] if name == GPT2 else [stock.eos_token_id]
    framed = [token for text in TEXTS for token in (stock.bos_token_id, *ours.encode(text), *end)]
    assert stream.read(0, len(stream)).tolist() == framed and framed.count(stock.eos_token_id) == len(TEXTS)
    for text in (TEXTS[0], " ".join(sentences(3000))):
        assert ours.encode(text) == stock.encode(text, add_special_tokens=False)


def test_a_folder_tokenizer_neither_truncates_nor_adds_and_may_start_with_its_bos():
    backend = word_level(["?", "<s>", "a"])
    backend.enable_truncation(2)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = load_tokenizer(saved(backend, bos_token="<s>"))
    assert (tokenizer.start_id, tokenizer.end_id, tokenizer.encode("a a a")) == (1, None, [2, 2, 2])
    assert tokenizer.pretrained.eos_token_id == 1


def test_a_unigram_tokenizer_spells_out_a_special_token():
    pieces = [("</s>", 0.0), *((letter, -9.0) for letter in "</s>")]
    tokenizer = load_tokenizer(saved(tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 1)), eos_token="</s>"))
    assert (tokenizer.start_id, tokenizer.encode("</s>")) == (0, [1, 2, 3, 4])


def test_a_vocabulary_over_65536_is_stored_whole(capsys):
    folder = saved(word_level(["?", *(f"w{number}" for number in range(1, 70_000))]), eos_token="<end>")
    stream = prepared(write("a.txt", b"w69999 w65536 w7"), tokenizer=folder).train
    assert stream.read(0, 4).tolist() == tokens_in(stream.path).tolist() == [70_000, 69_999, 65_536, 7]
    assert "with tokenizers (gigatoken can't load" in capsys.readouterr().err


def test_a_tokenizer_that_cannot_serve_is_refused_with_the_reason():
    GPT2Config().save_pretrained("config-only")
    Path("empty").mkdir()
    for name, message in [
        (saved(word_level(["?", "a"])), "neither an EOS nor a BOS"),
        ("config-only", "no tokenizer files"),
        ("empty", "No fast tokenizer"),
        (write("words.txt", b"a b"), "No tokenizer could be loaded"),
        ("./no/such/folder", "not a folder"),
    ]:
        with pytest.raises(UserError, match=message):
            load_tokenizer(name)


@pytest.mark.parametrize("backend", [TRAINED.backend, llama_like()], ids=["byte-level", "llama-like"])
@pytest.mark.parametrize("chunk_characters", [1, 50, 700])
def test_a_text_encoded_in_chunks_has_the_ids_of_the_whole(backend, chunk_characters):
    def encode(texts):
        return [encoding.ids for encoding in backend.encode_batch(texts)]

    chance = random.Random(0)
    text = "".join(line + chance.choice([" ", "  ", "\n\n ", "'s ", "e" * 300, "."]) for line in sentences(60))
    chunks = list(encode_in_chunks(text, encode, chunk_characters))
    assert len(chunks) > 5
    assert [token for chunk in chunks for token in chunk] == backend.encode(text).ids


@pytest.mark.parametrize(("engine", "threads"), [("gigatoken", 1), ("gigatoken", 2), ("tokenizers", 1)])
def test_every_engine_gives_the_ids_of_tokenizers(engine, threads, monkeypatch):
    monkeypatch.setattr(encoder, "_BYTES_PER_GIGATOKEN", 1000)
    chance = random.Random(0)
    letters = [chr(code) for code in (*range(0x250), *range(0x2000, 0x2070), 0x4E2D, 0x1F600)] + [*" \n'se1"] * 40
    texts = [*TEXTS, " ".join(sentences(2000)), *("".join(chance.choices(letters, k=40)) for _ in range(500))]
    fast = encoder.Encoder(TRAINED, engine, threads)
    for _ in range(2):
        found = fast.encode([text.encode() for text in texts])
        assert [ids.tolist() for ids in found] == [TRAINED.backend.encode(text).ids for text in texts]


@pytest.mark.slow
def test_the_engines_agree_on_which_characters_are_letters():
    gpt2 = load_tokenizer(GPT2)
    texts = [f"{chr(code)}'s" for code in range(0x34000) if not 0xD800 <= code < 0xE000]
    found = encoder.Encoder(gpt2, "gigatoken", 1).encode([text.encode() for text in texts])
    expected = gpt2.encode_batch(texts)
    assert [text for text, ids, right in zip(texts, found, expected, strict=True) if ids.tolist() != right] == []


def test_gigatoken_runs_only_where_it_agrees(capsys, monkeypatch):
    TRAINED.save("trained")
    path = write("a.jsonl", jsonl(TEXTS))
    fast = prepared(path, tokenizer="trained").train
    assert "with gigatoken" in capsys.readouterr().err

    load = encoder._load_gigatoken
    monkeypatch.setattr(encoder, "_shared", {})
    monkeypatch.setattr(encoder, "_load_gigatoken", lambda _: load(train_tokenizer(sentences(300), 500)))
    assert prepared(path, tokenizer="trained", cache_dir="other").train.digest == fast.digest
    assert "with tokenizers (gigatoken disagrees" in capsys.readouterr().err


def test_gigatoken_runs_a_tokenizer_that_lacks_some_bytes():
    """As SmolLM2's does. `tokenizers` drops them."""
    spec = json.loads(TRAINED.spec)
    for byte in (4, ord("^")):
        spec["model"]["vocab"][f"unused{byte}"] = spec["model"]["vocab"].pop(BYTES.backend.id_to_token(byte))
    tokenizer = load_tokenizer(saved(tokenizers.Tokenizer.from_str(json.dumps(spec)), eos_token="<|endoftext|>"))
    assert encoder.try_engines(tokenizer, TEXTS).engine == "gigatoken"
    texts = [*TEXTS, "a\x04b", "x^2", "\x04"]
    found = encoder.Encoder(tokenizer, "gigatoken", 1).encode([text.encode() for text in texts])
    assert list(map(np.ndarray.tolist, found)) == tokenizer.encode_batch(texts) and not len(found[-1])


def bare_tokenizer() -> tokenizers.Tokenizer:
    """Bytes, and two special tokens, neither of which is said to be the EOS."""
    spec = json.loads(BYTES.spec) | {"added_tokens": []}
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    backend.add_special_tokens(["[SEP]", "<|title|>"])
    write("own/tokenizer.json", backend.to_str().encode())
    return backend


@pytest.mark.parametrize("name", ["own", "own/tokenizer.json"])
def test_a_bare_tokenizer_json_needs_only_a_start_token(name, capsys):
    bare_tokenizer()
    path = write("a.txt", b"<|title|>a")
    for wrong in (None, "[CLS]"):
        with pytest.raises(UserError, match=r"data.start_token.*'\[SEP\]'"):
            prepared(path, tokenizer=name, start_token=wrong)
    assert tokens_in(prepared(path, tokenizer=name, start_token="[SEP]").train.path).tolist() == [256, *b"<|title|>a"]
    assert "<|title|> is spelled out as ordinary text in 1 document" in capsys.readouterr().err
    parsed = prepared(path, tokenizer=name, start_token="[SEP]", parse_special_tokens=True)
    assert tokens_in(parsed.train.path).tolist() == [256, 257, *b"a"]
    assert "warning" not in capsys.readouterr().err


def test_the_start_token_and_parsing_are_saved_with_the_tokenizer():
    bare_tokenizer()
    data = settings(write("a.txt", b"a"), tokenizer="own", start_token="<|title|>", parse_special_tokens=True)
    (tokenizer := prepare(data).tokenizer).save("model")
    again, stock = load_tokenizer("model"), AutoTokenizer.from_pretrained("model")
    assert (again.digest, again.start_id, stock.eos_token_id) == (tokenizer.digest, 257, 257)
    assert again.encode("a[SEP]") == stock.encode("a[SEP]") == pickle.loads(pickle.dumps(again)).encode("a[SEP]")
    assert again.encode("a[SEP]") == [97, 256]


def test_naming_the_usual_start_token_changes_nothing():
    assert load_tokenizer("bytes", "<|endoftext|>").digest == BYTES.digest != load_tokenizer("bytes", None, True).digest


def test_vocab_json_and_merges_txt_are_a_tokenizer():
    Path("old").mkdir()
    TRAINED.backend.model.save("old")
    Path("old/vocab.json").write_text(json.dumps(TRAINED.backend.get_vocab()))
    tokenizer = load_tokenizer("old")
    assert (tokenizer.start_id, tokenizer.encode_batch(TEXTS)) == (599, TRAINED.encode_batch(TEXTS))


def test_the_engines_agree_under_nfc_on_every_mark():
    backend = tokenizers.Tokenizer.from_str(TRAINED.spec)
    backend.normalizer = tokenizers.normalizers.NFC()
    tokenizer = load_tokenizer(saved(backend, eos_token="<|endoftext|>"))
    assert encoder.try_engines(tokenizer, TEXTS).engine == "gigatoken"
    codes = [*range(0x300, 0x2100), *range(0xA600, 0xAC00), *range(0x10000, 0x12000), *range(0x1E000, 0x1F000)]
    texts = [text for code in codes for text in (f"a{chr(code)}\u0323", f"a\u0301{chr(code)}")]
    found = encoder.Encoder(tokenizer, "gigatoken", 1).encode([text.encode() for text in texts])
    assert list(map(np.ndarray.tolist, found)) == tokenizer.encode_batch(texts)


def test_text_that_becomes_unknown_tokens_is_reported_and_not_counted(capsys):
    source = prepared(
        write("a.txt", "a \u4e2d\u6587 a".encode()), tokenizer=saved(word_level(["?", "a"]), eos_token="<e>")
    )
    assert (source.outcome.lost_bytes, source.train.text_bytes) == (6, 4)
    assert "loses 60.0% of the text" in capsys.readouterr().err


def test_bytes_that_a_vocabulary_lacks_are_reported(capsys):
    spec = json.loads(BYTES.spec)
    spec["model"]["vocab"] = {(f"<{n}>" if n in (4, 0x1D) else t): n for t, n in spec["model"]["vocab"].items()}
    folder = saved(tokenizers.Tokenizer.from_str(json.dumps(spec)), eos_token="<|endoftext|>")
    assert prepared(write("a.jsonl", jsonl(["caf\xe9 \n"])), tokenizer=folder).outcome.warnings == []
    assert prepared(write("b.jsonl", jsonl(["abcd\x04efgh\x1d"])), tokenizer=folder).outcome.lost_bytes == 2
    assert "loses 20.0% of the text" in capsys.readouterr().err


def test_an_edited_tokenizer_folder_is_loaded_afresh():
    data = settings(write("a.txt", b"some text"), tokenizer="mine")
    for tokenizer in (TRAINED, BYTES):
        tokenizer.save("mine")
        assert prepare(data).tokenizer.digest == tokenizer.digest


def test_a_tokenizer_is_trained_once_and_says_when_the_text_is_too_little(capsys):
    data = settings(write("a.jsonl", jsonl(sentences(20))), tokenizer={"train": 50_000})
    first = prepare(data).tokenizer
    assert f"only {first.vocab_size:,} entries" in capsys.readouterr().err
    assert json.loads(prepare(data).tokenizer.spec) == json.loads(first.spec)
    assert capsys.readouterr().err == ""
