"""What summary.json and the model card say of a run at one of its checkpoints."""

import math
from statistics import median
from typing import Any

from pipeline.errors import Diverged
from pipeline.model.config import ModelConfig
from pipeline.runs import journal
from pipeline.runs.branching import Origin, lineage
from pipeline.runs.checkpoints.format import Checkpoint
from pipeline.runs.folder import FORMAT, RunFolder

# How much higher than its first loss a run's last few must be for it to have diverged, and not merely stood still.
_WORSE, _LAST_STEPS = 1.1, 5


def summarize(checkpoint: Checkpoint, config: ModelConfig) -> dict[str, Any]:
    run, state = checkpoint.run, checkpoint.manifest.state
    events: dict[str, list[dict[str, Any]]] = {}
    for event in journal.read_lines(run.events):
        events.setdefault(event.get("event", ""), []).append(event)
    # A checkpoint of format 1 has neither, and one resumed from it has no first validation.
    first = events.get("validation", [{}])[-1] | state.first_metrics
    last = state.last_metrics or next(
        (line for line in journal.read_lines(run.metrics) if line["step"] == state.step), {}
    )
    if None in (last.get("val_loss", 0), last.get("loss", 0)):
        raise Diverged(
            f"The loss at step {state.step} is not finite, so the model was not exported. Start a new run with a "
            "lower optimizer.lr."
        )
    # Validation alone can't tell: it also rises when a model forgets, or learns its corpus by heart.
    trained_worse = median(state.spikes.losses[-_LAST_STEPS:] or [0]) > _WORSE * (first.get("loss") or math.inf)
    names = (run.read_record() or {}).get("validation") or list(last.get("val_sources", ["validation"]))
    before, after = (
        each.get("val_sources") or dict.fromkeys(each.get("val_fingerprints", names), each.get("val_loss"))
        for each in (first, last)
    )
    # Losses are set side by side only if the same tokens were scored. Earlier releases recorded no fingerprints.
    was, now = (each.get("val_fingerprints", {}) for each in (first, last))
    before = {name: loss for name, loss in before.items() if not (was and now) or was.get(name) == now.get(name)}
    if was and now and first["val_fingerprint"] != last["val_fingerprint"]:
        first = {"loss": first.get("loss")}
    verified = [start.get("verify") for start in (*events.get("start", [{}]), *events.get("stage", ()))]
    samples = {e["prompt"] + e["text"]: e for e in events.get("sample", ()) if e["step"] == state.step}
    return {
        "format": FORMAT,
        "steps": state.step,
        "tokens": state.tokens,
        "parameters": config.shape.parameters,
        "seconds": state.seconds,
        "diverged": trained_worse and last.get("val_loss", math.inf) > (first.get("val_loss") or 0),
        "loss": last.get("loss"),
        "initial_loss": first.get("loss"),
        **{key: value for key, value in last.items() if key.startswith("val_") or key == "tasks"},
        "initial_val_loss": first.get("val_loss"),
        "initial_val_perplexity": first.get("val_perplexity"),
        "validation": {
            name: {"before": before.get(name), "after": loss} for name, loss in after.items() if loss is not None
        },
        "best": {"step": state.best_step, "val_loss": state.best_val_loss} if state.best_step else None,
        "lineage": lineage(run, state),
        "verify": next((each for each in verified if each and each["fell_back"]), verified[-1]),
        "samples": [{"prompt": event["prompt"], "text": event["text"]} for event in samples.values()],
    }


def when_reached(
    run: RunFolder, loss: float | None, origin: Origin, initial_loss: float | None
) -> dict[str, Any] | None:
    """The run's own first validation that reached `loss`. If none did, its step, tokens and seconds are None."""
    if loss is None:
        return None
    lines = [line for line in journal.read_lines(run.metrics) if "val_loss" in line or line["step"] == origin.step]
    seconds = next((line["seconds"] for line in lines if line["step"] == origin.step), 0.0)
    start = {"step": origin.step, "tokens": origin.tokens, "seconds": seconds, "val_loss": initial_loss}
    own = (line for line in lines if line["step"] > origin.step)  # a parent's may be of another text
    first = next((line for line in (start, *own) if line.get("val_loss") is not None and line["val_loss"] <= loss), {})
    return {"val_loss": loss} | {key: first.get(key) for key in ("step", "tokens", "seconds")}
