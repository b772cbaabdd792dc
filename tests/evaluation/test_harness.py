"""The harness's task definitions under our scorer, beside the harness's own scores of the same local files."""

import json
import math
import random
from pathlib import Path

import pytest
import yaml
from transformers import GPT2Config

from pipeline import UserError
from pipeline.data.corpus import prepare
from pipeline.evaluation.chats import task_prompts
from pipeline.evaluation.predictor import Predictor
from pipeline.evaluation.tasks import TaskScorer, evaluate_tasks, read_tasks
from pipeline.model.loading import load_model
from pipeline.recipe.schema import DataSettings
from pipeline.tasks import harness
from pipeline.tasks.files import sample_numbers
from pipeline.tasks.loading import load_tasks, missing_tasks
from pipeline.tokenization.tokenizer import load_tokenizer
from tests.data.corpora import jsonl, texts_in, write
from tests.evaluation.conftest import save
from tests.runs_for_tests import metrics, prose, train_each

lm_eval = pytest.importorskip("lm_eval")

CHOICES = {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "right"}
DEFINITIONS = {
    "choose": CHOICES | {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}, {"metric": "acc_mutual_info"}]},
    "fixed": CHOICES
    | {"description": "A quiz.\n", "fewshot_config": {"sampler": "first_n"}, "metric_list": [{"metric": "acc"}]},
    "last": {"output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}]},
    "whole": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{question * 12}}",
        "num_fewshot": 0,
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n", "K"], "max_gen_toks": 6},
        "filter_list": [
            {
                "name": "letter",
                "filter": [{"function": "regex", "regex_pattern": "([a-z])"}, {"function": "take_first"}],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
}


def rows(seed, count=9):
    chance = random.Random(seed)
    return [
        {
            "question": prose(seed + n, 2 + n % 3).strip(),
            "options": [prose(chance.random(), 2).strip() for _ in range(3)],
            "right": n % 3,
            "word": chance.choice("abcdefghijklmnopqrstuvwxyz"),
        }
        for n in range(count)
    ]


def write_lines(path, values):
    write(path, "".join(json.dumps(row) + "\n" for row in values).encode())


@pytest.fixture(autouse=True)
def definitions(monkeypatch, tmp_path):
    """In tasks/, with a group of the first two. They are all that the harness knows by name."""
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    write_lines("rows/test.jsonl", rows(0))
    write_lines("rows/train.jsonl", rows(100))
    shared = {"dataset_path": "rows", "test_split": "test", "fewshot_split": "train"}
    shared |= {"doc_to_text": "Q: {{question}}", "doc_to_target": "{{word}}"}
    for name, own in DEFINITIONS.items():
        write(f"tasks/{name}.yaml", yaml.safe_dump({"task": name} | shared | own).encode())
    group = {"group": "both", "task": ["choose", "fixed"], "aggregate_metric_list": [{"metric": "acc"}]}
    write("tasks/both.yaml", yaml.safe_dump(group).encode())
    monkeypatch.setattr(harness, "_manager", lambda: TaskManager(include_path="tasks", include_defaults=False))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 96, "initializer_range": 0.3}
    config = GPT2Config(vocab_size=259, bos_token_id=256, eos_token_id=256, **shape)
    return save(tmp_path_factory.mktemp("model"), config, load_tokenizer("bytes", chat_template="chatml").save)


def by_the_harness(model, tasks, shots, manager=None, **options):
    from lm_eval.models.huggingface import HFLM

    lm, manager = HFLM(str(model), device="cpu", dtype="float32"), manager or harness._manager()
    return lm_eval.simple_evaluate(
        lm, tasks=tasks, num_fewshot=shots, task_manager=manager, bootstrap_iters=2, **options
    )


@pytest.mark.parametrize(("shots", "chat"), [(None, False), (2, False), (1, True)])
def test_scores_equal_the_harness_own(model, shots, chat, monkeypatch):
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    names = ["both", "last", "whole", "write"]
    theirs, loaded = by_the_harness(model, names, shots, apply_chat_template=chat), load_model(model)
    ours = evaluate_tasks(loaded, [f"tasks/{name}.yaml" for name in names], shots=shots, chat=chat).tasks
    assert ours.keys() == theirs["results"].keys()
    for name, results in theirs["results"].items():
        expected = {
            key.replace(",none", "").replace(",", "/"): value
            for key, value in results.items()
            if "," in key and "_stderr" not in key
        }
        assert expected and {key: ours[name][key] for key in expected} == pytest.approx(expected, rel=1e-4)
        assert ours[name].get("stderr") == pytest.approx(results.get("acc_stderr,none"))
    assert (ours["both"]["examples"], ours["both"].get("shots")) == (18, shots)

    writing = read_tasks("write", None, shots, task_prompts(loaded) if chat else None)
    [written] = TaskScorer.of(loaded, writing, chat=chat).respond(Predictor(loaded.model))
    assert written[:9] == [sample["resps"][0][0] for sample in theirs["samples"]["write"]]
    right = [
        (s["resps"][s["doc"]["right"]][0][0], s["arguments"][s["doc"]["right"]][1]) for s in theirs["samples"]["fixed"]
    ]
    bits = -sum(nats for nats, _ in right) / math.log(2) / sum(len(text) for _, text in right)
    assert ours["fixed"]["bits_per_byte"] == pytest.approx(bits, rel=1e-4)


SHUFFLING = """
import random
import numpy as np

def shuffled(rows):
    def shuffle(row):
        options = random.sample(row["options"], 3)
        return {"options": options, "question": f"{row['question']} {np.random.randint(1000)}"}
    return rows.map(shuffle, load_from_cache_file=False)
"""


def test_a_task_that_shuffles_asks_what_the_harness_asks_and_leaves_the_generators_alone(model):
    write("tasks/shuffling.py", SHUFFLING.encode())
    definition = Path("tasks/choose.yaml").read_text().replace("task: choose", "task: shuffle")
    write("tasks/shuffle.yaml", f"{definition}process_docs: !function shuffling.shuffled\n".encode())
    theirs = by_the_harness(model, ["shuffle"], None)
    asked = [tuple(pair) for sample in theirs["samples"]["shuffle"] for pair in sample["arguments"]]
    random.seed(7)
    [task] = read_tasks("tasks/shuffle.yaml", None, None)
    assert [(request.context, request.continuation) for request in task.subtasks["shuffle"].asked] == asked
    assert random.random() == random.Random(7).random()


def test_a_chat_model_goes_on_with_an_answer_that_the_task_begins(model):
    write("begun.yaml", Path("tasks/write.yaml").read_bytes() + b"gen_prefix: 'It is'\n")
    [task] = read_tasks("begun.yaml", 1, None, task_prompts(load_model(model)))
    assert task.requests[0].context.endswith("<|im_end|>\n<|im_start|>assistant\nIt is")


def test_a_limit_takes_the_same_sample_as_of_a_file(model):
    [task] = read_tasks("tasks/last.yaml", 4, None)
    expected = [f"Q: {rows(0)[number]['question']}" for number in sample_numbers(9, 4)]
    assert [request.context for request in task.subtasks["last"].asked] == expected
    scores = evaluate_tasks(model, ["tasks/both.yaml"], limit=4).tasks
    counts = {name: (each["examples"], each["sampled_from"]) for name, each in scores.items()}
    assert counts == {"both": (8, 18), "choose": (4, 9), "fixed": (4, 9)}


@pytest.mark.parametrize("chat", [False, True])
def test_a_built_in_task_draws_the_shots_that_the_harness_does(model, chat):
    from lm_eval.tasks import TaskManager

    for split, seed in (("train", 100), ("validation", 0)):
        piqa = [
            {"goal": r["question"], "sol1": r["options"][0], "sol2": r["options"][1], "label": r["right"] % 2}
            for r in rows(seed)
        ]
        write_lines(f"baber/piqa/{split}.jsonl", piqa)  # `datasets` takes a folder of that name in place of the Hub
    manager = TaskManager(include_path=Path(lm_eval.__file__).with_name("tasks") / "piqa", include_defaults=False)
    theirs = by_the_harness(model, ["piqa"], 2, manager, apply_chat_template=chat)
    [task] = read_tasks("piqa", None, 2, task_prompts(load_model(model)) if chat else None)
    asked = [tuple(pair) for sample in theirs["samples"]["piqa"] for pair in sample["arguments"]]
    assert [(request.context, request.continuation) for request in task.requests] == asked


@pytest.mark.parametrize("task", ["write", "tasks/write.yaml"])
def test_a_harness_task_is_fetched_once_and_decontaminates(task):
    question = " ".join(f"w{number}" for number in range(12))
    write_lines("rows/test.jsonl", [rows(0)[0] | {"question": question, "word": "right"}])
    texts = [f"{question} right", f"{question} wrong"]
    assert missing_tasks(["write"]) == ["the task write"]
    data = DataSettings(sources=write("a.jsonl", jsonl(texts)), tokenizer="bytes", validation=0, decontaminate=task)
    assert texts_in(prepare(data).sources[0].train.path) == texts[1:]
    load_tasks(["write"])
    assert missing_tasks(["write"]) == []


def test_what_cannot_be_scored_is_refused_with_the_reason():
    write("unsafe.yaml", Path("tasks/write.yaml").read_bytes() + b"unsafe_code: true\n")
    write("lost.yaml", Path("tasks/write.yaml").read_bytes().replace(b"{{word}}", b"{{wrod}}"))
    for task, message in [("chose", "Did you mean choose"), ("unsafe.yaml", "runs the code"), ("lost.yaml", "wrod")]:
        with pytest.raises(UserError, match=message):
            load_tasks([task])


@pytest.mark.slow
def test_a_sharded_run_logs_the_scores_that_eval_gives(project):
    names = ["tasks/both.yaml", "tasks/write.yaml"]
    tasks = json.dumps([{"task": name, "shots": 1} for name in names])
    train_each("zero3", 2, [f"eval.tasks={tasks}", "data.block_size=64", "train.steps=3", "eval.every_steps=2"])
    logged, expected = metrics()[-1]["tasks"], evaluate_tasks("run", names, shots=1).tasks
    assert logged == {name: pytest.approx(expected[name], rel=1e-4) for name in ("both", "write")}
