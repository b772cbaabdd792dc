"""A `run_clm.py` command, split into its launcher and its flags, and what to say of the flags that have no equal."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from pipeline.errors import UserError
from pipeline.importing.flags import Flags
from pipeline.recipe.validation_errors import near_miss

_TRAINERS_DEFAULTS = {field.name: field.default for field in dataclasses.fields(TrainingArguments)}
# The script's own, and those that Trainer had in transformers 4.
_OTHER_FLAGS = """model_name_or_path model_type config_overrides config_name tokenizer_name model_revision
trust_remote_code dtype torch_dtype dataset_name dataset_config_name train_file validation_file max_train_samples
max_eval_samples block_size validation_split_percentage keep_linebreaks warmup_ratio evaluation_strategy adafactor
per_gpu_train_batch_size group_by_length length_column_name fsdp_transformer_layer_cls_to_wrap fsdp_min_num_params
sharded_ddp torchdynamo use_ipex use_mps_device jit_mode_eval tpu_num_cores dispatch_batches split_batches""".split()  # noqa: SIM905
# The flags that change only speed, logs or where files go.
_HARMLESS = """cache_dir use_fast_tokenizer token use_auth_token low_cpu_mem_usage streaming overwrite_cache
overwrite_output_dir preprocessing_num_workers logging_* log_level* log_on_each_node disable_tqdm dataloader_* ddp_*
per_device_eval_batch_size per_gpu_eval_batch_size eval_accumulation_steps eval_on_start eval_do_concat_batches
eval_use_gather_object eval_delay prediction_loss_only include_for_metrics include_*_seen include_tokens_per_second
batch_eval_metrics save_on_each_node save_only_model save_safetensors hub_* do_predict local_rank debug
skip_memory_metrics remove_unused_columns use_liger_kernel liger_kernel_config tf32 torch_empty_cache_steps
half_precision_backend fp16_* bf16_full_eval torch_compile_* *_checkpointing_kwargs project trackio_* full_determinism
use_cache metric_for_best_model greater_is_better enable_jit_checkpoint average_tokens_across_devices
attn_implementation""".split()  # noqa: SIM905
_KNOWN = {*_TRAINERS_DEFAULTS, *_OTHER_FLAGS, *(name for name in _HARMLESS if "*" not in name)}
_ADVICE = {
    "label_smoothing_factor": "The loss is plain cross-entropy.",
    "optim": "The run uses AdamW. optimizer.name takes muon, or an optimizer of your own.",
    "lr_scheduler_type": "The recipe has the nearest schedule. With stages, it can follow any straight lines.",
    "data_seed": "seed decides both the weights and the order.",
    "model_revision": "Download that revision, and give its folder as the model.",
    "trust_remote_code": "No code from the Hub is run.",
    "dtype": "The weights are kept in fp32, and only the computation is in 16 bits.",
    "torch_dtype": "The weights are kept in fp32, and only the computation is in 16 bits.",
    "config_name": "A model that is continued keeps its own config. Change it with model.config.",
    "push_to_hub": "Upload the run's model/ folder with `hf upload`.",
    "load_best_model_at_end": "The best step is kept, and `pipeline export RUN:best FOLDER` exports it.",
    "fsdp": "Launch with `--launch fsdp`.",
    "fsdp_config": "Launch with `--launch fsdp`.",
    "use_cpu": "Set CUDA_VISIBLE_DEVICES to nothing.",
    "no_cuda": "Set CUDA_VISIBLE_DEVICES to nothing.",
    "eval_strategy": "Set eval.every_steps. Without it, only the first and last steps are validated.",
    "evaluation_strategy": "Set eval.every_steps. Without it, only the first and last steps are validated.",
    "eval_steps": "Set eval.every_steps to a number of steps.",
    "save_strategy": "Set checkpoint.every_steps. Without it, the run saves every 30 minutes and at its end.",
    "save_steps": "Set checkpoint.every_steps to a number of steps.",
}


def split_command(words: Sequence[str]) -> tuple[list[str], Flags]:
    """The words before the script, if it is among them, and the script's flags."""
    script = -1
    if words and not words[0].startswith("-"):
        script = next((index for index, word in enumerate(words) if word.endswith(".py")), -1)
    if not words[script + 1 :]:
        raise UserError("Give run_clm's flags, or its whole command, after `--`.")
    return list(words[: max(0, script)]), Flags(words[script + 1 :], _KNOWN)


def processes_started_by(launcher: Sequence[str]) -> int | None:
    """None if these words don't say, as when the number is in a config or is that of the machine's GPUs."""
    first_flag = next((index for index, word in enumerate(launcher) if word.startswith("--")), len(launcher))
    flags = Flags(launcher[first_flag:])

    def count(*names: str) -> int | None:
        """A launcher's short flags are taken for further values of the long flag before them."""
        values = [word for name in names for word in flags.words(name)[:1]]
        return int(values[0]) if values and values[0].isdecimal() and int(values[0]) else None

    programs = {Path(word).name for word in launcher}
    if "accelerate" in programs:
        return count("num_processes")
    on_a_node = count("nproc_per_node", "num_gpus", "num_accelerators")
    nodes = count("nnodes", "num_nodes") if "nnodes" in flags or "num_nodes" in flags else 1
    return on_a_node * nodes if on_a_node and nodes else None


def without_equal(flags: Flags) -> tuple[dict[str, str], list[str]]:
    """Of the flags that nothing has read: those that mattered, each with advice, and those that change no result."""
    mattered, harmless = {}, []
    for name, words in flags.unread.items():
        if any(fnmatchcase(name, pattern) for pattern in _HARMLESS) or _is_default(name, words):
            harmless.append(name)
        elif name in _KNOWN or name in _ADVICE:
            mattered[name] = _ADVICE.get(name, "The run goes without it.")
        else:
            meant = near_miss(name, _KNOWN)
            mattered[name] = f"It is not a flag of run_clm.{f' Did you mean --{meant}?' if meant else ''}"
    return mattered, harmless


def _is_default(name: str, words: list[str]) -> bool:
    default: Any = "main" if name == "model_revision" else _TRAINERS_DEFAULTS.get(name)
    if len(words) != 1 or default is None:
        return False
    with suppress(ValueError, TypeError):
        return float(words[0]) == float(default)
    return words[0].lower() == str(default).lower()
