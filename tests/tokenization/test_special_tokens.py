import pytest

from pipeline.data.corpus import prepare
from pipeline.errors import UserError
from pipeline.tokenization.tokenizer import load_tokenizer, train_tokenizer
from tests.data.corpora import jsonl, sentences, settings, write

OURS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def test_a_trained_tokenizer_counts_its_special_tokens_and_the_markers_in_its_size():
    source = {"files": write("code.jsonl", jsonl(sentences(300))), "fim": 0.5}
    tokenizer = prepare(settings(source, tokenizer={"train": 300, "special_tokens": ["<|file|>", "<repo>"]})).tokenizer
    special = ["<|endoftext|>", "<|file|>", "<repo>", *OURS]
    assert tokenizer.pretrained("".join(special)).input_ids == list(range(294, 300))
    assert set(tokenizer.pretrained.all_special_tokens) == set(special)
    assert tokenizer.vocab_size == 300


@pytest.mark.parametrize(
    ("size", "token", "message"), [(257, "<|file|>", "special tokens need 258"), (300, "ab", "token of ordinary text")]
)
def test_a_special_token_that_cannot_have_an_id_of_its_own_is_refused(size, token, message):
    with pytest.raises(UserError, match=message):
        train_tokenizer(["ab ab ab"], size, special_tokens=[token])


@pytest.mark.parametrize(
    "prompt",
    [
        "<fim_prefix> P <fim_suffix> S <fim_middle>",
        "<\uff5cfim\u2581begin\uff5c> P <\uff5cfim\u2581hole\uff5c> S <\uff5cfim\u2581end\uff5c>",
        "\u2581<PRE> P \u2581<SUF> S \u2581<MID>",
        "<|fim_prefix|> P <|fim_suffix|> S <|fim_middle|>",
        "[SUFFIX] S [PREFIX] P",
    ],
)
def test_a_published_model_keeps_its_own_markers_and_their_order(prompt):
    theirs = load_tokenizer("bytes").with_special_tokens(sorted(prompt.split()))
    ours = theirs.configured(fim=True)
    assert ours.fingerprint == theirs.fingerprint
    assert [ours.backend.id_to_token(token) for token in ours.fim_markers.prompt(b"P", b"S")] == prompt.split()


def test_any_other_tokenizer_gains_our_markers():
    assert load_tokenizer("bytes").fim_markers is None
    assert load_tokenizer("bytes", fim=True).special_tokens == ["<|endoftext|>", *OURS]
