import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pipeline import UserError
from pipeline.cli import app
from pipeline.data.corpus import prepare
from pipeline.recipe.schema import DataSettings, TaskChoice
from pipeline.tasks.files import Example
from pipeline.tasks.loading import check_tasks, load_tasks, missing_tasks, task_documents
from tests.data.commands import write_recipe
from tests.data.corpora import jsonl, missing, resumed, texts_in, write

ROW = {"context": "Café?", "choices": ["yes", "no"], "answer": 1}
PIQA = {"goal": "Dry a cup.", "sol1": "Use a towel.", "sol2": "Use a hose.", "label": 0}


def lines(*rows):
    return "".join((row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)) + "\n" for row in rows)


def read(text, encoding="utf-8"):
    Path("quiz.jsonl").write_bytes(text.encode(encoding))
    return load_tasks(["quiz.jsonl"])[0]


@pytest.mark.parametrize(
    ("row", "pairs", "answer"),
    [
        (ROW, [("Café?", "yes"), ("Café?", "no")], 1),
        (ROW | {"choices": [4, 5], "text": "ignored"}, [("Café?", "4"), ("Café?", "5")], 1),
        ({"text": "one two\nthree four\n"}, [("one two\nthree", "four")], 0),
        (
            {"activity_label": "Tea", "ctx_a": "[header] How to brew [title] Boil.", "ctx_b": "then TOM"}
            | {"endings": ["pours. [step] Wait.", " sits"], "label": "1"},
            [("Tea: How to brew. Boil. Then tom", ending) for ending in ("pours. Wait.", "sits")],
            1,
        ),
        (
            {"question": "Why?", "choices": {"text": ["Heat", "Cold"], "label": ["1", "2"]}, "answerKey": "2"},
            [("Question: Why?\nAnswer:", choice) for choice in ("Heat", "Cold")],
            1,
        ),
        (PIQA, [("Question: Dry a cup.\nAnswer:", choice) for choice in ("Use a towel.", "Use a hose.")], 0),
        (
            {"sentence": "Al beat Bo, so _ won.", "option1": "Al", "option2": "Bo", "answer": "1"},
            [("Al beat Bo, so Al", "won."), ("Al beat Bo, so Bo", "won.")],
            0,
        ),
    ],
)
def test_each_kind_of_row_gets_the_harness_prompt(row, pairs, answer):
    assert read(lines(row)).examples == [Example(pairs, answer)]
    assert task_documents("quiz.jsonl") == [" ".join(pairs[answer])]


def test_a_file_saved_on_windows_is_the_same_task():
    assert read(lines(ROW, "", ROW).replace("\n", "\r\n").rstrip(), "utf-8-sig") == read(lines(ROW, ROW))


@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_array_is_the_same_task(indent):
    assert read(json.dumps([ROW, ROW], indent=indent), "utf-8-sig") == read(lines(ROW, ROW))


def test_a_limit_takes_a_fixed_sample_from_all_over_the_task():
    read(lines(*({"context": str(n), "choices": ["no", "yes"], "answer": 1} for n in range(2000))))

    def numbers(limit):
        [task] = load_tasks(["quiz.jsonl"], limit=limit)
        assert task.sampled_from == (2000 if limit < 2000 else None)
        return [int(example.pairs[0][0]) for example in task.examples]

    quarters = Counter(number // 500 for number in numbers(400))
    assert all(75 <= quarters[quarter] <= 125 for quarter in range(4))  # 100, and about three standard deviations
    assert set(numbers(100)) < set(numbers(400)) and numbers(2000) == list(range(2000))
    assert numbers(3) == [91, 1058, 1624]  # Stored scores are compared with new ones, so the sample can never change.


def test_shots_are_other_examples_of_the_whole_file():
    read(lines(*({"context": f"q{n}", "choices": ["no", f"a{n}"], "answer": 1} for n in range(4))))
    [task] = load_tasks([TaskChoice(task="quiz.jsonl", shots=3)], limit=2)
    assert len(task.requests) == 4
    for request in task.requests[1::2]:
        number = int(request.continuation.removeprefix(" a"))
        *shots, question = request.context.split("\n\n")
        assert (sorted(shots), question) == ([f"q{n} a{n}" for n in range(4) if n != number], f"q{number}")
    with pytest.raises(UserError, match=r"too few other examples for 4 shots\. Ask for 3"):
        load_tasks([TaskChoice(task="quiz.jsonl", shots=4)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no examples"),
        (lines(ROW, ROW | {"answer": 2}), "line 2: the answer is 2, but the choices are numbered 0 to 1"),
        (lines(ROW | {"answer": -1}), "the answer is -1"),
        (lines(ROW | {"answer": "1"}), "the right choice's number"),
        (lines(ROW | {"answer": True}), "answer is wrong"),
        (lines(ROW | {"choices": ["yes", " "]}), "choices.1 is empty"),
        (lines(ROW | {"choices": ["yes"]}), "at least 2"),
        (lines(ROW, {"text": "a b"}), "line 2: context is wrong"),
        (lines({"text": "a b", "choices": ["c", "d"], "label": 0}), "both text and choices"),
        (lines({"query": "a", "gold": 0}), "its fields are query, gold"),
        (lines(ROW, '{"context": "cut'), "line 2: not JSON"),
        (lines([ROW, "a"]), "item 2: not an object"),
        (lines([ROW], [ROW]), "line 2: not JSON"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("good", "doubtful", "warning"),
    [
        (ROW, ROW | {"choices": [" yes", " no"]}, "1 of 2 examples have a space after the context or before a choice"),
        ({"text": "a b"}, {"text": "今天下雨"}, "1 of 2 examples have no space"),
    ],
)
def test_a_row_that_would_be_scored_otherwise_than_meant_gets_a_warning(good, doubtful, warning, capsys):
    read(lines(good))
    assert not capsys.readouterr().err
    read(lines(good, doubtful))
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused(encoding):
    with pytest.raises(UserError, match="line 1: not JSON in UTF-8"):
        read(lines(ROW), encoding)


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (["ARC-Easy"], "Did you mean arc_easy?"),
        (["mmlu"], r"clm-pipeline\[harness\]"),
        (["piqa", "piqa.jsonl"], "2 tasks are"),
    ],
)
def test_a_wrong_name_is_refused(tasks, message, monkeypatch):
    monkeypatch.setattr("pipeline.tasks.loading.find_spec", lambda name: None)  # as without the harness
    Path("piqa.jsonl").touch()
    with pytest.raises(UserError, match=message):
        check_tasks(tasks)


def publish_piqa(*rows):
    Path("baber/piqa").mkdir(parents=True)  # `datasets` takes a folder of the dataset's name in place of the Hub
    Path("baber/piqa/validation.jsonl").write_text(lines(*rows))
    Path("baber/piqa/train.jsonl").write_text(lines(PIQA, PIQA))


def test_prepare_fetches_a_task_and_it_is_read_from_the_cache_from_then_on():
    publish_piqa(PIQA)
    write_recipe(write("a.txt", b"some text"), validation=0, cache_dir="mine")
    assert missing_tasks(["piqa"], "mine") == ["the task piqa"]
    CliRunner().invoke(app, ["prepare", "recipe.yaml", "eval.tasks=piqa"], catch_exceptions=False)
    shutil.rmtree("baber")
    assert missing_tasks(["piqa"], "mine") == []
    assert task_documents("piqa", "mine") == ["Question: Dry a cup.\nAnswer: Use a towel."]


def test_decontamination_takes_a_task_by_name_or_file(monkeypatch):
    words = [f"w{number}" for number in range(40)]
    advice, question, right, wrong = (" ".join(words[a:b]) for a, b in [(0, 13), (13, 21), (21, 26), (26, 31)])
    publish_piqa(PIQA | {"sol1": advice})
    write("quiz.jsonl", lines({"context": question, "choices": [wrong, right], "answer": 1}).encode())
    texts = [f"So: {advice}.", f"{question} {right}", f"{question} {wrong}", "other text"]
    data = DataSettings(
        sources=write("a.jsonl", jsonl(texts)), tokenizer="bytes", validation=0, decontaminate=["piqa", "quiz.jsonl"]
    )
    assert "the tokens of a" in missing(data) and missing_tasks(["piqa"])  # asking downloads nothing
    first = prepare(data)
    assert texts_in(first.sources[0].train.path) == texts[2:] and missing(data) == []

    write("quiz.jsonl", lines({"context": question, "choices": [wrong, right], "answer": 0}).encode())
    assert texts_in(prepare(data).sources[0].train.path) == [texts[1], texts[3]]

    shutil.rmtree("baber")
    shutil.rmtree("cache/tasks")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert texts_in(resumed(data, first.record()).sources[0].train.path) == texts[2:]  # a run needs only its tokens

    write("piqa/mine.txt", f"{question} {right}".encode())
    assert texts_in(prepare(data).sources[0].train.path) == [texts[0], texts[3]]


def test_without_the_hub_the_error_says_where_to_put_the_data(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"its test split as JSON Lines in .*cache/tasks/lambada_openai\.jsonl"):
        load_tasks(["lambada"])
