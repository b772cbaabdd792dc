"""From a model's responses to a task's scores."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np

from pipeline.tasks.files import Example, Task
from pipeline.tasks.harness import HarnessTask, Subtask

TaskScores = dict[str, float | None]
"""One task's counts and metrics, whose names depend on the task.

The counts are `examples`, any `shots`, and `sampled_from` if the examples are a sample of that many. Each metric has a
`NAME_stderr`, except that the standard error of `acc` is plain `stderr`.
"""

Scores = dict[str, TaskScores]
"""By the task's name."""

Response = Any
"""What a model gives for a request.

For a `Likelihood` it is a pair: the log-likelihood, and whether every token was the likeliest. For a `Rolling` it is
the log-likelihood, and for a `GenerationRequest` the text.
"""


def file_scores(task: Task, responses: Sequence[Response]) -> Scores:
    remaining = iter(responses)
    by_example = [list(islice(remaining, len(example.pairs))) for example in task.examples]
    scores = _counts(len(task.examples), task.shots, task.sampled_from or len(task.examples))
    judged = [_judge(task, *pair) for pair in zip(task.examples, by_example, strict=True)]
    for metric, values in zip(task.metrics, zip(*judged, strict=True), strict=True):
        scores |= _perplexity(values) if metric == "perplexity" else _with_error(metric, *_mean(values))
    answers = [
        (found[example.answer][0], task.continuation(example.pairs[example.answer][1]))
        for example, found in zip(task.examples, by_example, strict=True)
    ]
    return {task.name: scores | _bits_per_byte(answers)}


def harness_scores(task: HarnessTask, responses: Sequence[Response], with_subtasks: bool) -> Scores:
    """By the harness's own filters, metrics and groups. A group that has no scores of its own has its subtasks'."""
    remaining, found, answers = iter(responses), {}, {}
    for name, subtask in task.subtasks.items():
        found[name] = _subtask_results(subtask, remaining)
        answers[name] = [(next(remaining)[0], answer.continuation) for answer in subtask.answers]
    members = {name: [name] for name in found}
    for name, group in reversed(task.groups.items()):
        if group.aggregate_metric_list:
            found = {name: group.aggregate(found)} | found
            members[name] = [member.task_name for member in group.get_all_tasks()]

    scores = {}
    for name in found if with_subtasks or task.name not in found else [task.name]:
        shots = max(task.subtasks[member].definition.config.num_fewshot or 0 for member in members[name])
        total_examples = sum(task.subtasks[member].total_examples for member in members[name])
        scores[name] = _counts(found[name]["sample_len"], shots, total_examples)
        for key, value in found[name].items():
            metric, _, filter_name = key.partition(",")
            if filter_name and not metric.endswith("_stderr") and isinstance(value, int | float | np.number):
                error = found[name].get(f"{metric}_stderr,{filter_name}", "N/A")
                ours = metric if filter_name == "none" else f"{metric}/{filter_name}"
                scores[name] |= _with_error(ours, float(value), None if error == "N/A" else float(error))
        if "bits_per_byte" not in scores[name]:
            scores[name] |= _bits_per_byte([answer for member in members[name] for answer in answers[member]])
    return scores


def _subtask_results(subtask: Subtask, responses: Iterator[Response]) -> dict[str, Any]:
    """A subtask's results under the harness's own keys, `METRIC,FILTER`, which its groups need to aggregate them."""
    definition, values = subtask.definition, defaultdict(list)
    for instance in definition.instances:
        instance.resps = list(islice(responses, instance.repeats))
    definition.apply_filters()
    examples = [list(instances) for _, instances in groupby(definition.instances, lambda instance: instance.doc_id)]
    for instances in examples:
        for name in instances[0].filtered_resps:
            filtered = [instance.filtered_resps[name] for instance in instances]
            for metric, value in definition.process_results(instances[0].doc, filtered).items():
                values[metric, name].append(value)

    results: dict[str, Any] = {"sample_len": len(examples)}
    for (metric, name), each in values.items():
        aggregate = definition.aggregation().get(metric, np.mean)
        kind, error = getattr(aggregate, "__name__", ""), None
        if kind == "perplexity":
            value, error = _perplexity(each).values()
        elif kind == "mean":
            value, error = _mean(each)
        else:  # for these the harness draws a bootstrap
            value = aggregate(each)
        results |= {f"{metric},{name}": value, f"{metric}_stderr,{name}": "N/A" if error is None else error}
    return results


def _judge(task: Task, example: Example, responses: list[Response]) -> list[float]:
    """What the example adds to each of the task's metrics."""
    log_likelihoods, greedy = np.array(responses, float).T
    if "perplexity" in task.metrics:
        return [greedy[0], log_likelihoods[0]]
    with np.errstate(divide="ignore", invalid="ignore"):
        by_character = log_likelihoods / [len(choice) for _, choice in example.pairs]
    right = {"acc": log_likelihoods.argmax() == example.answer, "acc_norm": by_character.argmax() == example.answer}
    return [float(right[metric]) for metric in task.metrics]


def _counts(examples: int, shots: int, total_examples: int) -> TaskScores:
    counts: TaskScores = {"examples": examples}
    if shots:
        counts["shots"] = shots
    if examples < total_examples:
        counts["sampled_from"] = total_examples
    return counts


def _with_error(metric: str, value: float, error: float | None) -> TaskScores:
    return {metric: value, "stderr" if metric == "acc" else f"{metric}_stderr": error}


def _mean(values: Any) -> tuple[float, float | None]:
    """The mean, and its standard error."""
    values = np.asarray(values, float)
    return float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None


def _perplexity(log_likelihoods: Sequence[float]) -> TaskScores:
    """The standard error is a first-order estimate, where the harness draws a bootstrap."""
    mean, error = _mean(log_likelihoods)
    perplexity = math.exp(min(-mean, 700))
    return _with_error("perplexity", perplexity, error and error * perplexity)


def _bits_per_byte(answers: list[tuple[float, str]]) -> TaskScores:
    """All the right answers' bits over all their bytes, from each one's log-likelihood and text."""
    if not answers:
        return {}
    bits = np.array([-log_likelihood / math.log(2) for log_likelihood, _ in answers])
    sizes = np.array([len(text.encode()) for _, text in answers])
    ratio = float(bits.sum() / sizes.sum())
    return _with_error("bits_per_byte", ratio, _mean((bits - ratio * sizes) / sizes.mean())[1])
