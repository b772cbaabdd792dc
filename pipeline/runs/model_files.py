"""Whether a run's `setup/` and `model/` are whole, as far as can be told without loading them.

Only files that are missing or cut short count. Users may edit an exported model, and add files to it.
"""

import json
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

CONFIG_FILES = ("config.json", "generation_config.json")
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = f"{WEIGHTS_FILE}.index.json"
_REQUIRED = ("config.json", "tokenizer.json", "tokenizer_config.json")


def damage_to_setup(folder: Path) -> str | None:
    """What is wrong with a folder that should hold a config and a tokenizer, if anything."""
    for name in _REQUIRED:
        if not (folder / name).is_file():
            return f"{name} is missing"
    return next(filter(None, map(damage_to_file, sorted(folder.iterdir()))), None)


def damage_to_model(folder: Path) -> str | None:
    """The same for one that should hold weights too."""
    problem = damage_to_setup(folder) or damage_to_file(folder / "generation_config.json")
    return problem or next(
        (f"{name} is missing" for name in _weight_files(folder) if not (folder / name).is_file()), None
    )


def _weight_files(folder: Path) -> list[str]:
    """Those that transformers would look for."""
    if (folder / WEIGHTS_FILE).is_file():
        return [WEIGHTS_FILE]
    if (folder / WEIGHTS_INDEX).is_file():
        return sorted(set(json.loads((folder / WEIGHTS_INDEX).read_bytes()).get("weight_map", {}).values()))
    return [WEIGHTS_INDEX if any(folder.glob("model-*.safetensors")) else WEIGHTS_FILE]


def has_whole_config(folder: Path) -> bool:
    paths = [folder / name for name in CONFIG_FILES]
    return paths[0].is_file() and not any(damage_to_file(path) for path in paths if path.exists())


def damage_to_file(path: Path) -> str | None:
    try:
        if path.suffix == ".json":
            status = path.stat()
            _parse(path.absolute(), status.st_size, status.st_ctime_ns)
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")  # which compares the file's size with its header
    except FileNotFoundError:
        return f"{path.name} is missing"
    except (ValueError, SafetensorError):
        return f"{path.name} is cut short or damaged"
    return None


@lru_cache(maxsize=4096)
def _parse(path: Path, size_bytes: int, changed_ns: int) -> None:
    """Once for each state of a file: a sweep often asks which runs are finished, and a tokenizer is tens of MB."""
    json.loads(path.read_bytes())
