"""The end of a run: its summary, and the model as a folder that stock transformers loads and `hf upload` publishes.

Both come from a checkpoint on disk, so they are the same under every engine, and any checkpoint can be exported.
"""

import math
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from safetensors import SafetensorError
from transformers import GenerationConfig

from pipeline.console import perplexity
from pipeline.devices import device_name, peak_memory_bytes
from pipeline.display import task_scores
from pipeline.errors import RunFailed, UserError
from pipeline.ingest.tokenizer import Tokenizer, load_tokenizer
from pipeline.model.config import ModelConfig, build_config
from pipeline.model.location import is_hub_name, read_config
from pipeline.model.weights import parameter_shapes
from pipeline.recipe import Recipe, load_recipe
from pipeline.runs import journal
from pipeline.runs.branching import Origin, lineage
from pipeline.runs.checkpoints.format import Checkpoint, checkpoint_path, find_checkpoint, write_tensors
from pipeline.runs.folder import FORMAT, RunFolder
from pipeline.runs.lineage import EXPORT_FILE, for_export
from pipeline.storage import replacing_folder, write_json

if TYPE_CHECKING:
    from pipeline.training.setup import PreparedRun

_PACKAGES = ("clm-pipeline", "torch", "transformers", "accelerate", "deepspeed", "tokenizers")
_MARKDOWN_ESCAPES = {ord(mark): f"&#{ord(mark)};" for mark in "&<>[]|`*_\\\n\r"}
# How much higher than its first loss a run's last few must be for it to have diverged, and not merely stood still.
_WORSE, _LAST_STEPS = 1.1, 5


def finish(run: "PreparedRun", device: torch.device) -> dict[str, Any]:
    folder, checkpoint = run.folder, Checkpoint(checkpoint_path(run.folder, run.steps))
    summary = _summarize(checkpoint, run.config)
    summary["target"] = _target(folder, run.recipe.eval.target_loss, run.origin, summary["initial_val_loss"])
    summary["versions"] = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    summary["hardware"] = {
        "device": device_name(device),
        "processes": run.parallelism.processes.count,
        "engine": run.parallelism.name,
        "peak_memory_bytes": peak_memory_bytes(device),
        "platform": platform.platform(),
    }
    _write_model(checkpoint, folder.model, run.recipe, run.config, run.corpus.tokenizer, summary)
    write_json(folder.summary, summary)
    return summary


def export_checkpoint(name: str | Path, destination: Path) -> Checkpoint:
    """`name` is a checkpoint, a run folder for its newest, or `RUN:best`."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{destination} is already there, and would be lost. Choose a new folder.")
    checkpoint = find_checkpoint(Path(name).expanduser())
    if not (run := checkpoint.run).setup.is_dir():
        raise UserError(f"{name} is outside its run folder, whose setup/ has the model's config and tokenizer.")
    recipe, tokenizer = load_recipe(run.recipe), load_tokenizer(run.setup)
    inherited = read_config(run.setup)
    config = build_config(recipe.model, recipe.data.block_size, tokenizer.vocab_size, tokenizer.start_id, inherited)
    _write_model(checkpoint, destination.resolve(), recipe, config, tokenizer, _summarize(checkpoint, config))
    return checkpoint


def _summarize(checkpoint: Checkpoint, config: ModelConfig) -> dict[str, Any]:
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
        raise RunFailed(
            f"The loss at step {state.step} is not finite, so the model was not exported. Start a new run with a "
            "lower optimizer.lr."
        )
    # Validation alone can't tell: it also rises when a model forgets, or learns its corpus by heart.
    trained_worse = median(state.spikes.losses[-_LAST_STEPS:] or [0]) > _WORSE * (first.get("loss") or math.inf)
    names = (run.read_record() or {}).get("validation") or list(last.get("val_sources", ["validation"]))
    before, after = (each.get("val_sources") or dict.fromkeys(names, each.get("val_loss")) for each in (first, last))
    verified = [start.get("verify") for start in events.get("start", [{}])]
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


def _target(run: RunFolder, loss: float | None, origin: Origin, initial_loss: float | None) -> dict[str, Any] | None:
    """The run's own first validation that reached `loss`. If none did, its step, tokens and seconds are None."""
    if loss is None:
        return None
    lines = [line for line in journal.read_lines(run.metrics) if "val_loss" in line or line["step"] == origin.step]
    seconds = next((line["seconds"] for line in lines if line["step"] == origin.step), 0.0)
    start = {"step": origin.step, "tokens": origin.tokens, "seconds": seconds, "val_loss": initial_loss}
    own = (line for line in lines if line["step"] > origin.step)  # a parent's may be of another text
    first = next((line for line in (start, *own) if line.get("val_loss") is not None and line["val_loss"] <= loss), {})
    return {"val_loss": loss} | {key: first.get(key) for key in ("step", "tokens", "seconds")}


def _write_model(
    checkpoint: Checkpoint,
    folder: Path,
    recipe: Recipe,
    config: ModelConfig,
    tokenizer: Tokenizer,
    summary: dict[str, Any],
) -> None:
    reader, stock_config = checkpoint.reader(), config.to_transformers()
    weights = {name: reader.weights(name) for name in parameter_shapes(config)}
    if spoiled := next((name for name, weight in weights.items() if not weight.isfinite().all()), None):
        raise RunFailed(f"{spoiled} in {checkpoint.path} is not finite, so the model was not exported.")
    card = _model_card(checkpoint.run.path.name, recipe, config, summary)
    try:
        with replacing_folder(folder) as draft:
            # What `save_pretrained` writes. In transformers 5.27 that call imports DeepSpeed, which takes seconds,
            # prints to stdout, and can fail on a GPU machine that has no CUDA toolkit.
            stock_config.save_pretrained(draft)
            GenerationConfig.from_model_config(stock_config).save_pretrained(draft)
            write_tensors(weights, draft / "model.safetensors")
            tokenizer.save(draft)
            write_json(draft / EXPORT_FILE, for_export(checkpoint.run, recipe.data.cache_dir))
            (draft / "README.md").write_text(card + "\n", encoding="utf-8")
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"Could not write {folder}: {error}. The checkpoint is whole: mend that and rerun.") from None


def _model_card(name: str, recipe: Recipe, config: ModelConfig, summary: dict[str, Any]) -> str:
    """The card is published, so it names Hub repositories but no local path."""
    templates = Environment(loader=PackageLoader("pipeline.training", ""), undefined=StrictUndefined, trim_blocks=True)
    templates.filters |= {"text": lambda text: text.translate(_MARKDOWN_ESCAPES), "perplexity": perplexity}
    templates.filters["task_scores"] = task_scores
    stages, sources = summary["lineage"], dict[str, dict[str, Any]]()
    for source in (source for stage in stages for source in stage["sources"]):
        earlier = sources.get(source["digest"], {}).get("trained_tokens", 0)
        sources[source["digest"]] = source | {"trained_tokens": earlier + source["trained_tokens"]}
    start = stages[0]["init_from"] if stages else recipe.model.init_from
    return templates.get_template("card.md.jinja").render(
        name=name,
        model_type=config.family.model_type,
        shape=config.shape,
        recipe=recipe,
        summary=summary,
        sources=sources.values(),
        datasets=sorted({dataset for stage in stages for dataset in stage["datasets"]}),
        pretrained=start is not None,
        base_model=start if is_hub_name(start) else None,
    )


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
