"""`eval --task` beside lm-evaluation-harness: whether each example gets the same scores, and how long each takes.

    python benchmarks/tasks.py openai-community/gpt2 --shots 5 --examples 100 --rounds 3
    python benchmarks/tasks.py openai-community/gpt2 hellaswag --shots 0

Needs `lm-eval`. A task is a name of the harness's, or its YAML file. Without one, it is made up here: questions of
fifteen words with four choices of five, each after shots of its own or, with `--same-shots`, after the same ones, as
in MMLU. Both get the same requests, and a model that is already loaded, in fp32. A round times one and then the other,
from the text to its log-likelihoods. The harness is timed at each of `--batch-sizes`, and its best counts.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from lm_eval.models.huggingface import HFLM

from pipeline.evaluation.inputs import load
from pipeline.evaluation.predictor import Predictor
from pipeline.evaluation.tasks import TaskScorer
from pipeline.tasks.harness import load_harness_task

TOLERANCE_NATS = 2e-3
WORDS = "water stone light house river small green paper under after round field bread horse night early"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model folder or a Hub name")
    parser.add_argument("tasks", nargs="*", help="that score choices or last words")
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--same-shots", action="store_true")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16])
    options = parser.parse_args()

    loaded = load(options.model)
    harness = HFLM(options.model, dtype="float32", device=str(loaded.model.device))
    print(f"{options.model} on {loaded.model.device}, {torch.get_num_threads()} threads, {options.shots} shots")
    with tempfile.TemporaryDirectory() as folder:
        names = options.tasks or [made_up_task(Path(folder), options.examples, options.same_shots)]
        tasks = [load_harness_task(name, options.shots, options.examples) for name in names]
    agreed = [compare(task, loaded, harness, options) for task in tasks]
    raise SystemExit(0 if all(agreed) else "The scores differ.")


def made_up_task(folder, examples, same_shots):
    chance = random.Random(0)

    def words(count):
        return " ".join(chance.choices(WORDS.split(), k=count))

    (folder / "rows").mkdir()
    for split, count in (("train", 1000), ("test", examples)):
        rows = [{"question": words(15), "options": [words(5) for _ in range(4)], "right": n % 4} for n in range(count)]
        (folder / f"rows/{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    definition = {
        "task": "made_up",
        "dataset_path": str(folder / "rows"),
        "dataset_kwargs": {"cache_dir": str(folder / "cache"), "keep_in_memory": True},
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n" if same_shots else "default"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}?\nAnswer:",
        "doc_to_choice": "options",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "task.yaml").write_text(yaml.safe_dump(definition))
    return str(folder / "task.yaml")


def compare(task, loaded, harness, options):
    instances = [instance for subtask in task.subtasks.values() for instance in subtask.definition.instances]
    our_seconds, their_seconds = [], {size: [] for size in options.batch_sizes}
    for _ in range(options.rounds):
        began = time.perf_counter()
        [responses] = TaskScorer.of(loaded, [task]).respond(Predictor(loaded.model))
        our_seconds.append(time.perf_counter() - began)
        for size, seconds in their_seconds.items():
            harness.batch_size_per_gpu, began = size, time.perf_counter()
            expected = np.array(harness.loglikelihood(instances, disable_tqdm=True), float)
            seconds.append(time.perf_counter() - began)

    ours = {
        (request.context, request.continuation): found for request, found in zip(task.requests, responses, strict=True)
    }
    found = np.array([ours[instance.args] for instance in instances], float)
    difference = np.abs(found[:, 0] - expected[:, 0]).max()
    print(f"{task.name}: {len(instances)} continuations, log-likelihoods within {difference:.1e}")
    for size, seconds in their_seconds.items():
        print(f"  harness at batch size {size}: {np.median(seconds):.1f} s")
    best = min(map(np.median, their_seconds.values()))
    print(f"  eval: {np.median(our_seconds):.1f} s, {best / np.median(our_seconds):.2f} times the harness's speed")
    return difference < TOLERANCE_NATS and np.array_equal(found[:, 1], expected[:, 1])


if __name__ == "__main__":
    main()
