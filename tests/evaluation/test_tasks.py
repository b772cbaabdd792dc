import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pipeline import UserError
from pipeline.evaluation import tasks as scoring
from pipeline.evaluation.tasks import TaskScorer, evaluate_tasks
from pipeline.ingest.preparation.encoder import try_engines
from pipeline.ingest.tasks import Example, Task
from pipeline.ingest.tokenizer import load_tokenizer, train_tokenizer
from pipeline.model.loading import load_model
from tests.runs_for_tests import pipeline_command, run_command

PAIRS = [
    [("the cat", "sat on"), ("the cat", "sat"), ("the cat", "ran"), ("the cat", "sat on it"), ("the cat", "ran")],
    [("a dog ", "ran"), ("a dog ", "to")],
    [("the cat", "sat"), ("the dog", "sat")],
    [("", "a mat"), ("", "the mat")],
    [("the cat sat on the mat and a dog", "ran"), ("the cat sat on the mat and a dog", "sat on it")],
]
QUIZ = Task("quiz", ("acc", "acc_norm"), [Example(pairs, 1) for pairs in PAIRS])


def one_by_one(model, encode, start, context_size):
    """Each choice in a forward pass of its own, as the harness does it."""
    found = []
    for context, choice in (pair for pairs in PAIRS for pair in pairs):
        before = encode(context.rstrip())
        after = encode(f"{context} {choice}")[len(before) :]
        ids = ((before or [start]) + after)[-context_size - 1 :]
        scores = model(torch.tensor([ids[:-1]])).logits[0, -len(after) :].log_softmax(-1)
        found.append([scores[range(len(after)), after].sum().item(), (scores.argmax(1) != torch.tensor(after)).sum()])
    return np.array(found)


def calling(model):
    return lambda function, *tensors: function(model, *tensors)


def scorer_for(model, tasks, **options):
    options = {"block_size": 16, "device": model.device} | options
    return TaskScorer(tasks, load_tokenizer("bytes"), model.config, **options)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"attn_implementation": "eager"}),
        *((kind, {"num_key_value_heads": 1, "intermediate_size": 64}) for kind in ("llama", "qwen2", "qwen3")),
        ("qwen3", {"num_key_value_heads": 1, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}),
        ("gpt_neox", {"intermediate_size": 64}),
        ("bloom", {}),
    ],
)
def test_log_likelihoods_are_those_of_each_choice_by_itself(kind, settings):
    torch.manual_seed(0)
    shape = {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, initializer_range=0.3, bos_token_id=256, eos_token_id=256, **shape, **settings)
    model = AutoModelForCausalLM.from_config(config).eval()
    found = np.concatenate(scorer_for(model, [QUIZ]).by_example(calling(model))["quiz"])
    assert found == pytest.approx(one_by_one(model, lambda text: list(text.encode()), 256, 16), abs=1e-4)


def test_a_model_with_a_bos_gets_it_and_its_logits_stay_capped(foreign_model):
    loaded = load_model(foreign_model)
    found = np.concatenate(TaskScorer.of(loaded, [QUIZ]).by_example(calling(loaded.model))["quiz"])
    encode = AutoTokenizer.from_pretrained(foreign_model).encode
    assert found == pytest.approx(one_by_one(loaded.model, encode, 1, 64), abs=1e-4)


def test_a_large_task_gets_the_same_tokens_from_the_faster_engine(monkeypatch):
    texts = [f"{context} {choice}" for pairs in PAIRS for context, choice in pairs] + ["", "caf\xe9 <|endoftext|>"]
    tokenizer = train_tokenizer(texts, 280)
    monkeypatch.setattr(scoring, "_CHARACTERS_WORTH_AN_ENGINE", 0)
    assert try_engines(tokenizer, texts).engine == "gigatoken"
    assert scoring._token_ids(texts, tokenizer) == tokenizer.encode_batch(texts)


def test_a_context_is_computed_once_and_the_output_layer_only_where_it_is_scored(stock):
    task = Task("quiz", ("acc",), [Example([("0123456789", choice) for choice in ("ab", "cd", "ce")])])
    seen = []
    with (
        stock.transformer.wte.register_forward_hook(lambda _, __, out: seen.append(out.shape[:2])),
        stock.lm_head.register_forward_hook(lambda _, __, out: seen.append(out.shape[:2])),
    ):
        scorer_for(stock, [task]).score(calling(stock))
    assert seen == [(1, len("0123456789 ac")), (1, len("9 ac"))]


def test_every_token_of_a_choice_longer_than_the_context_is_scored(altered):
    model = AutoModelForCausalLM.from_pretrained(altered({}, others=0.0))
    task = Task("long", ("acc",), [Example([("q", "x" * 50), ("q", "y" * 15)])])
    [result] = scorer_for(model, [task]).by_example(calling(model))["long"]
    assert result[:, 0] == pytest.approx([-51 * math.log(257), -16 * math.log(257)])


@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_ranks_make_as_many_passes_and_their_parts_add_up(stock, world_size):
    task = Task("quiz", QUIZ.metrics, QUIZ.examples * 45)
    whole, parts, passes = scorer_for(stock, [task]), [], []
    assert whole.passes % world_size
    for rank in range(world_size):
        passes.append(calls := [])
        with stock.lm_head.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
            scorer = scorer_for(stock, [task], rank=rank, world_size=world_size)
            scores = scorer.score(calling(stock), lambda part: parts.append(part) or sum(parts))
    assert [len(calls) for calls in passes] == [math.ceil(whole.passes / world_size)] * world_size
    assert scores == whole.score(calling(stock))


def test_scores_by_hand(altered, command):
    shares = {" ": 0.4, "a": 0.3, "b": 0.2, "c": 0.1}
    model = altered({ord(letter): math.log(share) for letter, share in shares.items()})
    # c beats aaa, at 0.04 to 0.0108, but not by the character.
    rows = [(["aaa", "c"], 0), (["a", "b"], 0), (["a", "b"], 1), (["c", "b"], 1), (["never", "read"], 0)]
    write_rows("quiz.jsonl", [{"context": "q", "choices": choices, "answer": answer} for choices, answer in rows])
    write_rows("cloze.jsonl", [{"text": "x y a"}, {"text": "x bc"}])
    arguments = ["eval", model, "--task", "quiz.jsonl", "cloze.jsonl", "--limit", 4]
    tasks = json.loads(command(*arguments, "--json"))["tasks"]
    assert tasks["quiz"] == pytest.approx(
        {"examples": 4, "acc": 0.5, "stderr": math.sqrt(1 / 12), "acc_norm": 0.75, "acc_norm_stderr": 0.25}
    )
    assert (tasks["cloze"]["acc"], tasks["cloze"]["perplexity"]) == pytest.approx((0, (0.12 * 0.008) ** -0.5))
    assert command(*arguments).splitlines()[1].split() == [
        "quiz",
        "4",
        "50.00%",
        "±",
        "28.87%",
        "75.00%",
        "±",
        "25.00%",
    ]


def test_the_last_word_counts_only_if_every_token_is_the_likeliest(altered):
    model = AutoModelForCausalLM.from_pretrained(altered({ord(" "): 0.0}))
    task = Task("cloze", ("acc", "perplexity"), [Example([("abc", word)]) for word in (" ", "x", "x ", "  ")])
    assert scorer_for(model, [task]).score(calling(model))["cloze"]["acc"] == 0.5


def test_damaged_weights_are_an_error_and_not_a_score(altered):
    write_rows("quiz.jsonl", [{"context": "q", "choices": ["a", "b"], "answer": 0}])
    with pytest.raises(UserError, match="predicts NaN"):
        evaluate_tasks(altered({0: math.nan}), "quiz.jsonl")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "either files"), (["a.txt", "--task", "piqa"], "either files"), (["a.txt", "--limit", 3], "--limit counts")],
)
def test_options_that_do_not_go_together_are_refused(command, arguments, message):
    with pytest.raises(UserError, match=message):
        command("eval", "model", *arguments)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="gloo")
def test_two_processes_give_the_scores_of_one(byte_model):
    write_rows("cloze.jsonl", [{"text": f"example number {n} ends in {n * n}"} for n in range(150)])
    done = run_command(pipeline_command("eval", byte_model, "--task", "cloze.jsonl", "--json", engine="ddp"))
    assert json.loads(done.stdout)["tasks"]["cloze"] == pytest.approx(
        evaluate_tasks(byte_model, "cloze.jsonl").tasks["cloze"]
    )
