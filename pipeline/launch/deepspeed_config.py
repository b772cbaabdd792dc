"""Reading the DeepSpeed config that a launch gives, in any spelling, and finding all that is wrong with it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.launch import deepspeed_keys as keys
from pipeline.launch.deepspeed_keys import OFFLOADS, ZERO
from pipeline.launch.files import DEEPSPEED_VARIABLES, read_json
from pipeline.recipe.validation_errors import near_miss

_DEFAULT_STAGE = 2  # Accelerate's
_SECTIONS = (ZERO, "optimizer", "scheduler", "optimizer.params", "scheduler.params", "fp16", "bf16", "torch_autocast")
_LOSSY = "is lossy communication, which is not supported"


@dataclass(frozen=True)
class DeepSpeedFile:
    name: str = field(compare=False)
    values: Mapping[str, Any]
    """In today's spellings, and without those that are `auto`."""

    def get(self, dotted_key: str) -> Any:
        """None where the file is silent."""
        value: Any = self.values
        for key in dotted_key.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    def section(self, dotted_key: str) -> Mapping[str, Any]:
        value = self.get(dotted_key)
        return value if isinstance(value, Mapping) else {}

    def count(self, key: str) -> int | None:
        """None too for a mistaken value, which is among the `problems`."""
        return int(self.get(key)) if _is_count(self.get(key)) else None

    @property
    def stage(self) -> int:
        """0 is no sharding. A mistaken stage is among the `problems`."""
        stage = self.get(f"{ZERO}.stage")
        return int(stage) if stage in (1, 2, 3) else 0

    @property
    def precisions(self) -> dict[str, str]:
        """By the section that turns each on."""
        autocast = "fp16" if self.get("torch_autocast.dtype") in ("float16", "fp16", None) else "bf16"
        kinds = {"bf16": "bf16", "fp16": "fp16", "torch_autocast": autocast}
        return {section: kind for section, kind in kinds.items() if self.get(f"{section}.enabled") is True}

    @property
    def zero_settings(self) -> dict[str, Any]:
        """The part of the file that DeepSpeed itself is given."""
        zero = self.section(ZERO)
        given = {key: zero[key] for key in keys.ZERO_SWITCHES if key in zero}
        given |= {key: int(zero[key]) for key in keys.ZERO_SIZES if key in zero}
        for key in OFFLOADS:
            if self.get(f"{ZERO}.{key}.device") == "cpu":
                given[key] = {name: value for name, value in zero[key].items() if name in ("device", "pin_memory")}
        return given | {"stage": self.stage}

    @property
    def unused(self) -> list[str]:
        """The keys that ask for something, and have no effect."""
        named = [key for key in self.values if key in keys.UNUSED or key not in keys.TOP_LEVEL]
        named += [f"{ZERO}.{key}" for key in self.section(ZERO) if key in keys.ZERO_UNUSED or not self.stage]
        for section in (f"{ZERO}.{key}" for key in OFFLOADS):
            named += [f"{section}.{key}" for key in self.section(section) if key not in keys.OFFLOAD_READ]
        if self.stage in (1, 2) and self.get(f"{ZERO}.offload_param.device") == "cpu":
            named.append(f"{ZERO}.offload_param")
        for section in self.precisions:
            named += [f"{section}.{key}" for key in self.section(section) if key not in ("enabled", "dtype")]
        return [key for key in named if self._asks_for(key)]

    def problems(self) -> Iterator[str]:
        """Those that it has with any recipe."""
        yield from self._mistaken_keys()
        yield from self._mistaken_values()
        yield from self._unsupported()

    def _asks_for(self, key: str) -> bool:
        value = self.get(key)
        if isinstance(value, Mapping) and "enabled" in value:
            return bool(value["enabled"])
        return bool(value)

    def _mistaken_keys(self) -> Iterator[str]:
        for key in self.values:
            meant = None if key in keys.TOP_LEVEL else near_miss(key, keys.TOP_LEVEL)
            if meant:
                yield f"{key} is not a key of a DeepSpeed config. Did you mean {meant}?"
            elif key in keys.ZERO_KEYS and key not in keys.TOP_LEVEL:
                yield f"{key} belongs under {ZERO}."
        for key in self.section(ZERO):
            if key not in keys.ZERO_KEYS:
                meant = near_miss(key, keys.ZERO_KEYS)
                remedy = f"Did you mean {meant}?" if meant else "Remove it."
                yield f"{ZERO}.{key} is not a key of a DeepSpeed config. {remedy}"

    def _mistaken_values(self) -> Iterator[str]:
        switches = [f"{ZERO}.{key}" for key in (*keys.ZERO_SWITCHES, *(f"{part}.pin_memory" for part in OFFLOADS))]
        switches += ["fp16.enabled", "bf16.enabled", "torch_autocast.enabled"]
        sections = [*_SECTIONS, *(f"{ZERO}.{key}" for key in OFFLOADS)]
        counts = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        expected = [
            (sections, "an object in braces", lambda value: isinstance(value, Mapping)),
            (switches, "true or false", lambda value: isinstance(value, bool)),
            ([f"{ZERO}.{key}" for key in keys.ZERO_SIZES], "a number of 0 or more", is_number),
            (counts, "a whole number above 0", _is_count),
            ([f"{ZERO}.stage"], "0, 1, 2 or 3", lambda value: value in (0, 1, 2, 3)),
            (
                [f"{ZERO}.{key}.device" for key in OFFLOADS],
                "cpu or none",
                lambda value: value in ("cpu", "none", "nvme"),
            ),
        ]
        for names, kind, is_right in expected:
            for key in names:
                if self.get(key) is not None and not is_right(self.get(key)):
                    yield f"{key} is {json.dumps(self.get(key))}, and should be {kind}."
        if len(set(self.precisions.values())) > 1:
            yield "both fp16 and bf16 are enabled. Keep one."

    def _unsupported(self) -> Iterator[str]:
        for key, remedy in keys.UNSUPPORTED.items():
            if self._asks_for(key) and self.get(key) not in ({"autotp_size": 0}, {"autotp_size": 1}):
                yield f"{key} is not supported. {remedy}"
        for key in (*keys.ZERO_UNSUPPORTED, "offload_optimizer.super_offload"):
            if self._asks_for(f"{ZERO}.{key}") and self.get(f"{ZERO}.{key}") != -1:
                yield f"{ZERO}.{key} is not supported. Remove it."
        for key in keys.ZERO_LOSSY:
            if self._asks_for(f"{ZERO}.{key}"):
                yield f"{ZERO}.{key} {_LOSSY}. Remove it."
        for key in ("communication_data_type", "data_types.grad_accum_dtype"):
            if self.get(key) not in (None, "fp32"):
                yield f"{key} {self.get(key)} {_LOSSY}. Set it to fp32."
        for key in OFFLOADS:
            if self.get(f"{ZERO}.{key}.device") == "nvme":
                yield f"{ZERO}.{key} is to NVMe, which is not supported. Set its device to cpu."
        # Below a ratio of 1, DeepSpeed steps the rest with an AdamW of its own.
        ratio = self.get(f"{ZERO}.offload_optimizer.ratio")
        if ratio not in (None, 1):
            yield f"{ZERO}.offload_optimizer.ratio {ratio} is partial offload, which is not supported. Set it to 1."


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < float("inf")


def _is_count(value: Any) -> bool:
    return is_number(value) and value >= 1 and value == int(value)


def read_deepspeed_json(name: str, launchers: Mapping[str, Any] | None = None) -> DeepSpeedFile:
    """`launchers` are the values that a launch file or the launcher's flags give, by the JSON's dotted keys."""
    if not Path(name).is_file():
        raise UserError(f"The launch file has deepspeed_config_file {name}, which is not a file. Check the path.")
    written = read_json(Path(name))
    if not isinstance(written, dict):
        raise UserError(f"{name} is not a DeepSpeed config, which is a JSON object.")
    file = DeepSpeedFile(name, _in_todays_spellings(written))
    filling = {f"{ZERO}.stage": _DEFAULT_STAGE} if file.get(f"{ZERO}.stage") == "auto" else {}
    for key, value in (launchers or {}).items():
        if file.get(key) not in (None, "auto", value):
            raise UserError(f"{name} has {key} {file.get(key)}, and the launch file makes it {value}. Keep one.")
        filling[key] = value
    return DeepSpeedFile(name, _filled_in(_without_auto(file.values), filling))


def read_deepspeed_config(variables: Mapping[str, str], launch_name: str) -> DeepSpeedFile:
    """From the JSON file that a launch names, and the launch file's own keys."""
    given = {key: variables.get(name, "none") for key, name in DEEPSPEED_VARIABLES.items()}
    in_json = {"zero_stage": f"{ZERO}.stage", "gradient_clipping": "gradient_clipping"}
    in_json |= {f"{key}_device": f"{ZERO}.{key}.device" for key in OFFLOADS}
    launchers = {in_json[key]: _as_number(given[key]) for key in in_json if given[key] not in ("none", "auto")}
    if given["deepspeed_config_file"] != "none":
        return read_deepspeed_json(given["deepspeed_config_file"], launchers)
    return DeepSpeedFile(launch_name, _filled_in({ZERO: {"stage": _DEFAULT_STAGE}}, launchers))


def _in_todays_spellings(written: Mapping[str, Any]) -> dict[str, Any]:
    values = {"bf16" if key == "bfloat16" else key: value for key, value in written.items()}
    if isinstance(values.get(ZERO), bool):
        values[ZERO] = {"stage": int(values[ZERO]), "allgather_bucket_size": values.pop("allgather_size", None)}
    if not isinstance(values.get(ZERO), dict):
        return values
    zero = values[ZERO] = {keys.RENAMED.get(key, key): value for key, value in values[ZERO].items()}
    pin_memory = zero.pop(keys.OLD_PIN_MEMORY, None)
    for old, new in keys.OLD_OFFLOADS.items():
        if zero.pop(old, None) not in (None, False, "auto"):
            zero[new] = zero.get(new) or {"device": "cpu", "pin_memory": pin_memory}
    return values


def _without_auto(section: Mapping[str, Any]) -> dict[str, Any]:
    """An `enabled` that is `auto` is off until the recipe says otherwise. Numbers and switches may be in quotes."""
    values: dict[str, Any] = {}
    for key, value in section.items():
        if isinstance(value, Mapping):
            values[key] = _without_auto(value)
        elif value not in (None, "auto"):
            values[key] = {"true": True, "false": False}.get(value, _as_number(value)) if type(value) is str else value
        elif key == "enabled":
            values[key] = False
    return values


def _filled_in(values: dict[str, Any], by_dotted_key: Mapping[str, Any]) -> dict[str, Any]:
    for dotted_key, value in by_dotted_key.items():
        *parents, key = dotted_key.split(".")
        section = values
        for parent in parents:
            section = section.setdefault(parent, {}) if isinstance(section, dict) else section
        if isinstance(section, dict):  # Anything else is among the file's problems.
            section[key] = value
    return values


def _as_number(text: str) -> int | float | str:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text
