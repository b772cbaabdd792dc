"""AdamW's state in a checkpoint of transformers' Trainer, by the names of the model's parameters."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.runs.trainer_checkpoint import TrainerCheckpoint

MOMENTS = ("exp_avg", "exp_avg_sq")
_NORM_NAME = re.compile(r"layernorm|rmsnorm|(^|\.|_)norm($|\.)")


class TrainerAdamState:
    """Refuses a state that isn't AdamW's, or isn't of this model. `model` may be on the meta device."""

    def __init__(self, checkpoint: TrainerCheckpoint, model: nn.Module) -> None:
        self._checkpoint = checkpoint
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self.groups: list[dict[str, Any]] = checkpoint.optimizer["param_groups"]
        self._states: Mapping[Any, Mapping[str, Any]] = checkpoint.optimizer.get("state", {})
        for state in self._states.values():
            if state and state.keys() - {"step"} != set(MOMENTS):
                raise checkpoint.refusal(f"was not trained with plain AdamW: its state has {', '.join(state)}")
        self._keys = {} if checkpoint.universal else self._keys_by_name(model)
        """What `_states` calls each parameter."""
        for name, shape in self._shapes.items():
            if self._stored(name, MOMENTS[0]).numel() != shape.numel():
                raise self._misfit(name)

    @cached_property
    def updates(self) -> int:
        """AdamW's own count, which leaves out the steps that fp16 skipped."""
        counts = [int(each["step"]) for each in (*self._states.values(), *self.groups) if "step" in each]
        universal = self._checkpoint.universal
        file = next(universal.glob("*/step.pt"), None) if universal else None
        return int(self._checkpoint.load(file)) if file else max(counts, default=self._checkpoint.step)

    @property
    def decayed(self) -> set[str] | None:
        """The parameters that have weight decay. None if the checkpoint doesn't say."""
        keys = {key for group in self.groups if group["weight_decay"] for key in group["params"]}
        return {name for name, key in self._keys.items() if key in keys} if self._keys else None

    def moments(self, name: str, betas: tuple[float, float]) -> dict[str, Tensor]:
        """For an AdamW with these `betas`, whose bias correction should give the same estimates as Trainer's did."""
        moments, updates = {}, max(1, self.updates)
        for kind, ours, theirs in zip(MOMENTS, betas, self.groups[0]["betas"], strict=True):
            scale = (1 - ours**updates) / (1 - float(theirs) ** updates)
            moments[kind] = scale * self._stored(name, kind).float().reshape(self._shapes[name])
        return moments

    def master_weights(self, name: str) -> Tensor | None:
        """DeepSpeed's, in fp32. The model's own file then has them rounded to 16 bits."""
        return self._stored(name, "fp32").reshape(self._shapes[name]).clone() if self._checkpoint.universal else None

    def _stored(self, name: str, kind: str) -> Tensor:
        universal = self._checkpoint.universal
        if universal is None:
            state = self._states.get(self._keys[name])  # which is empty if the parameter never had a gradient
            return state[kind] if state else torch.zeros(()).expand(self._shapes[name])
        file = universal / name / f"{kind}.pt"
        if not file.is_file():
            raise self._misfit(name)
        saved = self._checkpoint.load(file)
        tensor: Tensor = saved["param"] if isinstance(saved, dict) else saved
        return tensor

    def _keys_by_name(self, model: nn.Module) -> dict[str, Any]:
        """FSDP stores names. torch stores only numbers, in the order of the groups that Trainer made."""
        keys = [key for group in self.groups for key in group["params"]]
        if all(isinstance(key, str) for key in keys):
            first = {parameter: name for name, parameter in model.named_parameters()}  # A tied one has two names.
            names = {name: first[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
            found = {names.get(key.replace("_orig_mod.", "")): key for key in keys}
            if missing := [name for name in self._shapes if name not in found]:
                raise self._misfit(missing[0])
            return {name: found[name] for name in self._shapes}
        sizes = [len(group["params"]) for group in self.groups if group["params"]]
        for groups in _possible_groups(model):
            if [len(group) for group in groups if group] == sizes:
                numbers = dict(zip((name for group in groups for name in group), keys, strict=True))
                if all(self._fits(name, number) for name, number in numbers.items()):
                    return numbers
        raise self._checkpoint.refusal(
            f"has an optimizer of {len(keys):,} parameters that don't match the model's {len(self._shapes):,}. "
            "Some were frozen or grouped by hand, or transformers has since changed this family's layout"
        )

    def _fits(self, name: str, key: int) -> bool:
        state = self._states.get(key)
        return not state or bool(state[MOMENTS[0]].shape == self._shapes[name])

    def _misfit(self, name: str) -> Exception:
        return self._checkpoint.refusal(f"has no optimizer state that fits the model's {name}")


def _possible_groups(model: nn.Module) -> Iterator[list[list[str]]]:
    """Trainer puts the parameters that decay first. Which those are has changed between its versions."""
    names = [name for name, _ in model.named_parameters()]
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in names}
    always = {name for name in names if "bias" in name or isinstance(owners[name], nn.LayerNorm)}
    named_as_norms = {name for name in names if _NORM_NAME.search(name.lower())}
    rms_norms = {name for name in names if "RMSNorm" in type(owners[name]).__name__}
    vectors = {name for name, parameter in model.named_parameters() if parameter.ndim < 2}
    for exempt in (always | named_as_norms, always | rms_norms, always, vectors, set()):
        yield [[name for name in names if name not in exempt], [name for name in names if name in exempt]]
