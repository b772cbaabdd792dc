"""`eval --task` beside lm-evaluation-harness: whether each example gets the same scores, and how long each takes.

    python benchmarks/tasks.py openai-community/gpt2 hellaswag --examples 200 --rounds 3

Needs `lm-eval`. Both get the same examples, evenly spaced through the task, and a model that is already loaded, in
fp32. A round times one and then the other, from the examples' text to their log-likelihoods. The harness is timed at
each of `--batch-sizes`, and its best counts.
"""

import argparse
import logging
import time
from dataclasses import replace

import numpy as np
import torch
from lm_eval import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from pipeline.evaluation.inputs import load
from pipeline.evaluation.tasks import TaskScorer
from pipeline.ingest.tasks import load_tasks

TOLERANCE_NATS = 1e-3


class TimedHarness(HFLM):
    def loglikelihood(self, requests, disable_tqdm=False):
        began = time.perf_counter()
        results = super().loglikelihood(requests, disable_tqdm=True)
        self.seconds = time.perf_counter() - began
        return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model folder or a Hub name")
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--examples", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    options = parser.parse_args()

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    loaded = load(options.model)
    harness = TimedHarness(options.model, dtype="float32", device=str(loaded.model.device))
    manager = TaskManager()
    print(f"{options.model} on {loaded.model.device}, {torch.get_num_threads()} threads")
    agreed = [compare(task, loaded, harness, manager, options) for task in load_tasks(options.tasks)]
    raise SystemExit(0 if all(agreed) else "The scores differ.")


def compare(task, loaded, harness, manager, options):
    chosen = np.unique(np.linspace(0, len(task.examples) - 1, options.examples).astype(int)).tolist()
    task = replace(task, examples=[task.examples[index] for index in chosen])
    theirs = manager.load([task.name])
    our_seconds, their_seconds = [], {size: [] for size in options.batch_sizes}
    for _ in range(options.rounds):
        began = time.perf_counter()
        scorer = TaskScorer.of(loaded, [task])
        ours = scorer.by_example(lambda function, *tensors: function(loaded.model, *tensors))
        our_seconds.append(time.perf_counter() - began)
        for size, seconds in their_seconds.items():
            harness.batch_size_per_gpu = size
            result = evaluate(harness, theirs, samples={task.name: chosen}, bootstrap_iters=0, log_samples=True)
            seconds.append(harness.seconds)

    samples = sorted(result["samples"][task.name], key=lambda sample: sample["doc_id"])
    expected = np.array([choice for sample in samples for choice in sample["filtered_resps"]], float)
    found = np.concatenate(ours[task.name])
    difference = np.abs(found[:, 0] - expected[:, 0]).max()
    same_greedy = np.array_equal(found[:, 1] == 0, expected[:, 1] == 1)
    scores = scorer.summarize(ours)[task.name]
    figures = {metric: (scores[metric], result["results"][task.name][f"{metric},none"]) for metric in task.metrics}

    print(f"{task.name}: {len(chosen)} examples, log-likelihoods within {difference:.1e}")
    for metric, (our_score, their_score) in figures.items():
        print(f"  {metric:<11}{our_score:.5f}, and in the harness {their_score:.5f}")
    for size, seconds in their_seconds.items():
        print(f"  harness at batch size {size}: {np.median(seconds):.1f} s")
    best = min(map(np.median, their_seconds.values()))
    print(f"  eval: {np.median(our_seconds):.1f} s, {best / np.median(our_seconds):.2f} times the harness's speed")
    return difference < TOLERANCE_NATS and same_greedy and all(np.isclose(*pair) for pair in figures.values())


if __name__ == "__main__":
    main()
