"""Model folders that hold something other than plain weights, and what to use in their place."""

import shlex
from pathlib import Path
from typing import Any

from pipeline.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
_LFS_POINTER = b"version https://git-lfs"
# transformers turns these back into floats by itself. Any other method needs a package of its own, and often a GPU.
_CAN_BE_DEQUANTISED = ("fp8", "mxfp4")


def weight_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in _WEIGHT_FILES for file in folder.glob(pattern))


def refuse_other_contents(path: Path) -> None:
    """Whatever can be told from the files' names and first bytes."""
    if (path / ADAPTER_CONFIG).is_file():
        raise adapter_refusal(str(path))
    if path.suffix == ".gguf" or (any(path.glob("*.gguf")) and not weight_files(path)):
        raise UserError(f"{path} is a GGUF model, which is for llama.cpp. Use the model that it was converted from.")
    for file in filter(Path.is_file, weight_files(path)):
        with file.open("rb") as opened:
            if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UserError(f"{file} is a Git LFS pointer, and not the weights. Run `git lfs pull` in {path}.")


def adapter_refusal(name: str) -> UserError:
    """An adapter beside its base is refused too. transformers applies it only if peft happens to be installed."""
    script = f"import peft; peft.AutoPeftModelForCausalLM.from_pretrained({name!r})"
    script += ".merge_and_unload().save_pretrained('merged')"
    command = shlex.join(["python", "-c", script.replace("'", '"')])
    return UserError(
        f"{name} has a PEFT adapter, such as a LoRA, and we read only plain weights. Merge it into its base with "
        f"`{command}`, copy the tokenizer's files there, and use that folder. If the weights beside it have been "
        f"merged already, remove {ADAPTER_CONFIG}."
    )


def dequantise_on_loading(config: Any, name: str) -> None:
    """Change a transformers config so that its model is read as floats, or refuse it."""
    for part in (config, config.get_text_config()):
        settings = getattr(part, "quantization_config", None) or getattr(part, "quantization", None)  # MLX's key
        if not isinstance(settings, dict):
            continue
        method = settings.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in settings else None)
        if method not in _CAN_BE_DEQUANTISED:
            raise UserError(
                f"{name} is quantised{f' with {method}' if method else ''}, and we read only plain weights. Use the "
                "unquantised model that it was made from, which its model card usually names as `base_model`."
            )
        part.quantization_config = settings | {"dequantize": True}
