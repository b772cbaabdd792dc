import json
import math
import re
from collections import Counter
from itertools import islice

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline import UserError, generate
from pipeline.cli import models
from pipeline.evaluation.generation import sample_each
from pipeline.evaluation.predictor import Predictor
from pipeline.model.loading import load_model
from pipeline.terminal.display import condensed
from pipeline.tokenization.tokenizer import load_tokenizer
from tests.evaluation.families import FAMILIES, tiny_model

SHARES = {"a": 0.5, "b": 0.3, "c": 0.15, "d": 0.05}


@pytest.mark.parametrize(
    ("prompt", "start_token", "ids"), [("Hi", False, [72, 105]), ("Hi", True, [256, 72, 105]), ("", False, [256])]
)
def test_greedy_equals_transformers(byte_model, stock, prompt, start_token, ids):
    expected = stock.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12)[0, len(ids) :].tolist()
    result = generate(byte_model, prompt, temperature=0, max_new_tokens=12, start_token=start_token)
    assert result.token_ids == expected


def test_greedy_equals_transformers_on_other_architectures_and_keeps_their_spaces(foreign_model):
    tokenizer = AutoTokenizer.from_pretrained(foreign_model)
    ids = tokenizer("the cat", return_tensors="pt").input_ids
    expected = (
        AutoModelForCausalLM.from_pretrained(foreign_model)
        .generate(ids, do_sample=False, max_new_tokens=20, suppress_tokens=list(range(len(tokenizer), 128)))[0]
        .tolist()
    )
    result = generate(foreign_model, "the cat", temperature=0, max_new_tokens=20)
    assert result.token_ids == expected[3:]
    assert "the cat" + result.text == tokenizer.decode([token for token in expected[1:] if token != 2])


@pytest.mark.parametrize("prompt", ["short", "a prompt that is already longer than the context"])
def test_beyond_its_context_the_model_sees_the_latest_tokens(byte_model, stock, prompt):
    ids = list(prompt.encode())
    for _ in range(40):
        ids.append(stock(torch.tensor([ids[-16:]])).logits[0, -1].argmax().item())
    assert generate(byte_model, prompt, temperature=0, max_new_tokens=40).token_ids == ids[-40:]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_of_prompts_is_continued_as_each_is_with_no_cache(family):
    model = tiny_model(family)
    predictor = Predictor(model)
    prompts = [list(b"the cat"), list(b"a" if predictor.obeys_masks else b"a brush")]
    written = list(islice(predictor.write(prompts, lambda logits: logits.argmax(1).tolist(), 12), 8))
    for ids, found in zip(prompts, zip(*written, strict=True), strict=True):
        for _ in range(8):
            ids.append(model(torch.tensor([ids[-12:]])).logits[0, -1].argmax().item())
        assert list(found) == ids[-8:]


def test_a_seed_repeats_a_sample_and_leaves_the_global_generator_alone(byte_model):
    loaded = load_model(byte_model)
    state = torch.get_rng_state()
    first, second = generate(loaded, max_new_tokens=20), generate(loaded, max_new_tokens=20)
    assert generate(loaded, max_new_tokens=20, seed=first.seed) == first
    assert first.seed != second.seed
    assert generate(loaded, max_new_tokens=20, seed=1).text != generate(loaded, max_new_tokens=20, seed=2).text
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, SHARES),
        ({"temperature": 0.5}, {letter: share**2 for letter, share in SHARES.items()}),
        ({"temperature": 1e-300}, {"a": 1}),
        ({"temperature": 1, "top_k": 2}, {"a": 0.5, "b": 0.3}),
        ({"temperature": 1, "top_p": 0.9}, {"a": 0.5, "b": 0.3, "c": 0.15}),
    ],
)
def test_samples_follow_the_distribution_that_the_options_define(altered, options, weights):
    model = altered({ord(letter): math.log(share) for letter, share in SHARES.items()})
    counts = Counter(generate(model, max_new_tokens=500, seed=0, **options).text)
    shares = {letter: count / 500 for letter, count in counts.items()}
    expected = {letter: weight / sum(weights.values()) for letter, weight in weights.items()}
    assert shares == pytest.approx(expected, abs=0.067)  # three standard deviations at most


def test_padding_in_the_vocabulary_is_never_sampled(foreign_model):
    loaded = load_model(foreign_model)
    samples = [generate(loaded, temperature=100, max_new_tokens=10, seed=seed) for seed in range(10)]
    real_tokens = len(AutoTokenizer.from_pretrained(foreign_model))
    assert max(token for sample in samples for token in sample.token_ids) < real_tokens < 64


def test_the_end_token_stops_generation_and_is_not_text(altered):
    result = generate(altered({256: 0.0}), "bye")
    assert (result.text, result.token_ids, result.stopped_by) == ("", [256], "end_token")


def test_text_is_streamed_in_whole_characters(altered):
    pieces = []
    model = altered(dict.fromkeys("é".encode(), 0.0))
    result = generate(model, max_new_tokens=60, seed=0, on_text=pieces.append)
    assert "".join(pieces) == result.text == bytes(result.token_ids).decode(errors="replace")
    assert sum(piece.endswith("é") for piece in pieces) == bytes(result.token_ids).count("é".encode()) > 5


def test_the_command_prints_prompt_and_continuation_or_json(altered, command):
    arguments = "generate", altered({ord("!"): 0.0}), "--prompt", "[b]Hi", "--max-new-tokens", 3
    assert command(*arguments) == "[b]Hi!!!\n"
    result = json.loads(command(*arguments, "--json"))
    assert (result["text"], result["token_ids"]) == ("!!!", [33, 33, 33])


def test_a_model_cannot_send_escape_codes_to_a_terminal(altered, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    models.generate(str(altered({0x1B: 0.0})), max_new_tokens=2)
    assert capsys.readouterr().out == "\\x1b\\x1b\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "--temperature"),
        ({"temperature": math.nan}, "--temperature"),
        ({"top_p": 0}, "--top-p"),
        ({"top_k": 0}, "--top-k"),
        ({"max_new_tokens": 0}, "--max-new-tokens"),
        ({"prompt": "caf\udce9"}, "not valid UTF-8"),
    ],
)
def test_a_wrong_option_is_explained_before_the_model_is_loaded(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        generate(tmp_path / "no-model", **options)


def test_each_prompt_is_sampled_with_its_own_seed(altered):
    model = altered(dict.fromkeys(b"abcd", 0.0))  # it ignores the prompt, so one seed would give one text
    samples = sample_each(model, ["x", "y", "x"], seed=3, max_new_tokens=12)
    assert len({sample.text for sample in samples}) == 3
    assert sample_each(model, ["x", "y", "x"], seed=3, max_new_tokens=12) == samples
    assert generate(model, "y", seed=samples[1].seed, max_new_tokens=12) == samples[1]


def test_a_run_of_blank_lines_is_shown_as_one():
    assert condensed("a\n\n \n\t\n\n    b\n\nc\n\n\n") == "a\n\n    b\n\nc"


@pytest.mark.parametrize(("terminal", "shown"), [(True, "x\n"), (False, "x" + "\n" * 31)])
def test_blank_lines_fill_a_pipe_but_not_a_terminal(altered, capsys, monkeypatch, terminal, shown):
    model = altered({10: 0.0})
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    models.generate(str(model), "x", max_new_tokens=30)
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize("stops", [["ab"], ["dcb", "ca"], ["aab", "ab"], ["never"]])
def test_text_ends_before_the_first_stop_string_and_no_part_of_that_is_shown(altered, stops):
    model = load_model(altered({ord(letter): math.log(share) for letter, share in SHARES.items()}))
    options, shown = {"seed": 1, "temperature": 1, "max_new_tokens": 40}, []
    whole = generate(model, "x", **options).text
    result = generate(model, "x", stop=stops, on_text=shown.append, **options)
    assert result.text == "".join(shown) == re.split("|".join(stops), whole)[0]
    assert result.stopped_by == ("max_new_tokens" if stops == ["never"] else "stop")


def test_a_gap_is_filled_as_transformers_continues_its_markers(tmp_path, byte_model, command):
    model = AutoModelForCausalLM.from_pretrained(byte_model)
    torch.manual_seed(0)
    model.resize_token_embeddings(260, mean_resizing=False)
    model.save_pretrained(tmp_path / "fim")
    load_tokenizer("bytes", fim=True).save(tmp_path / "fim")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "fim")

    def stock_middle(prefix, suffix, count):
        ids = tokenizer(f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>", return_tensors="pt").input_ids
        return model.generate(ids, do_sample=False, max_new_tokens=count)[0, ids.shape[1] :].tolist()

    printed = command(
        "generate", tmp_path / "fim", "--prompt=ab", "--suffix=yz", "--temperature=0", "--max-new-tokens=6"
    )
    assert printed == f"ab{tokenizer.decode(stock_middle('ab', 'yz', 6))}yz\n"
    # Of a context of 16, a quarter is kept for the middle and 3 tokens are markers.
    long = generate(tmp_path / "fim", "abcdefghijklm", suffix="nopqrstuvwxyz", temperature=0, max_new_tokens=20)
    assert (long.token_ids[:4], len(long.token_ids)) == (stock_middle("ijklm", "nopq", 4), 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"suffix": "x"}, "no markers"), ({"suffix": "x", "chat": True}, "Choose one"), ({"stop": ""}, "--stop is empty")],
)
def test_a_suffix_or_stop_that_cannot_take_effect_is_refused(byte_model, options, message):
    with pytest.raises(UserError, match=message):
        generate(byte_model, "a", **options)
