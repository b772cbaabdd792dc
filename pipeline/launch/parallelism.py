"""Where a run trains: the engine and its processes, from a launch file or from what `accelerate launch` made of one.

`train`, `plan` and `submit` all read and check a launch here, so what one accepts the others accept. No torch.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pipeline.errors import UserError
from pipeline.launch import deepspeed_recipe
from pipeline.launch.deepspeed_config import DeepSpeedFile, read_deepspeed_config
from pipeline.launch.files import (
    SUPPORTED,
    find_launch,
    launcher_variables,
    layout_sizes,
    read_launch_file,
    unsupported,
)
from pipeline.launch.problems import LaunchProblem, refuse
from pipeline.recipe import Recipe
from pipeline.runtime.mesh import Mesh
from pipeline.runtime.processes import Processes, under_launcher
from pipeline.terminal.console import note_once

__all__ = ["Parallelism", "find_launch", "layout_sizes", "read_launch_file"]

# Variables that ask for what is not supported: the values that don't, the launch file's key, and the remedy.
_OFF = ("false", "no", "0", "none")
_REFUSED = {
    "ACCELERATE_USE_MEGATRON_LM": (_OFF, "Megatron-LM", SUPPORTED),
    "ACCELERATE_USE_SAGEMAKER": (_OFF, "SageMaker", SUPPORTED),
    "ACCELERATE_MIXED_PRECISION": (("no", "bf16", "fp16", "fp8"), "{}", "Use bf16, fp16 or fp8."),
    "ACCELERATE_DYNAMO_BACKEND": (("no", "inductor"), "dynamo_backend {}", "Use inductor, or remove it."),
    "ACCELERATE_DYNAMO_MODE": (("default",), "dynamo_mode {}", "Remove it."),
    "PARALLELISM_CONFIG_CP_SIZE": (("1",), "context parallelism", "Use parallelism_config_sp_size, as sp.yaml does."),
    "FSDP_OFFLOAD_PARAMS": (_OFF, "fsdp_offload_params", "Remove it, or use zero3-offload."),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": (_OFF, "fsdp_activation_checkpointing_offload", "Remove it."),
    "FSDP_IGNORED_MODULES": (_OFF, "fsdp_ignored_modules", "Remove it: every weight is sharded."),
}
# FSDP's strategies, by name and by number: whether each shards within a node only, and frees weights after a forward.
_FSDP_STRATEGIES = {
    **dict.fromkeys(["full_shard", "1", "true"], (False, True)),
    **dict.fromkeys(["shard_grad_op", "2", "false"], (False, False)),
    **dict.fromkeys(["hybrid_shard", "4"], (True, True)),
    **dict.fromkeys(["hybrid_shard_zero2", "5"], (True, False)),
}


class LaunchSetting(NamedTuple):
    """A value that a launch file gives to a key of the recipe's `train` section."""

    key: str
    value: str | int
    launch_key: str
    """What the launch file calls it."""


@dataclass(frozen=True)
class Parallelism:
    engine: Literal["ddp", "fsdp", "deepspeed"] = "ddp"
    processes: Processes = field(default_factory=Processes)
    zero_stage: int = 0
    offload_optimizer: bool = False
    hybrid: bool = False
    """FSDP shards within groups of processes, and replicates across them."""
    replicas: int | None = None
    """The number of those groups. By default each node is one."""
    shard_size: int | None = None
    """The processes in each group, if the launch file says."""
    reshard_after_forward: bool = True
    activation_checkpointing: bool = False
    deepspeed: DeepSpeedFile | None = None
    """DeepSpeed's config. Without a ZeRO stage, the engine is DDP all the same."""
    train_settings: tuple[LaunchSetting, ...] = ()
    """What the launch file says of the recipe's `train` section."""
    accumulation_steps: int | None = None
    sequence: int = 1
    tensor: int = 1
    expert: int = 1

    @property
    def name(self) -> str:
        """`single`, or the name of the shipped launch file that is like this one."""
        if self.engine == "deepspeed":
            return f"zero{self.zero_stage}{'-offload' if self.offload_optimizer else ''}"
        if self._split_sizes:
            return "+".join(self._split_sizes)
        if self.engine == "fsdp":
            return "hsdp" if self.hybrid else "fsdp"
        return "ddp" if self.processes.count > 1 else "single"

    @property
    def layout(self) -> str:
        """Its name with its sizes, such as `tp=4,sp=2`, which `--launch` takes too."""
        sizes = self._split_sizes | ({"replicas": self.replicas} if self.replicas else {})
        return ",".join(f"{key}={size}" for key, size in sizes.items()) or self.name

    @property
    def _split_sizes(self) -> dict[str, int]:
        sizes = {"tp": self.tensor, "sp": self.sequence, "ep": self.expert}
        return {key: size for key, size in sizes.items() if size > 1}

    @property
    def shards_weights(self) -> bool:
        return self.engine == "fsdp" or self.zero_stage == 3

    @property
    def shards(self) -> int:
        """The number of parts into which the optimizer's state is split."""
        if self.engine == "ddp":
            return 1
        if not self.hybrid:
            return self.processes.count
        return self.processes.count // self.replicas if self.replicas else self.processes.count_on_node

    @property
    def mesh(self) -> Mesh:
        replicate, shard = self.processes.count // self.shards, self.shards // (self.sequence * self.tensor)
        return Mesh(self.processes.rank, replicate, shard, self.sequence, self.tensor, self.expert)

    @classmethod
    def from_environment(cls, launch: str | Path | None = None) -> Self:
        """`launch` is a launch file or a DeepSpeed JSON, for launchers that have none of their own to hand on."""
        ranks = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or 1)
        if ranks > 1 and "MASTER_ADDR" in os.environ and "RANK" not in os.environ:  # each would train alone
            raise unsupported("mpirun", "Use ddp.yaml, which starts CPU processes too.")
        processes = Processes.from_launcher()
        if launch is None:
            return cls._from_variables(os.environ, processes)
        if any(os.environ.get(f"ACCELERATE_USE_{engine}", "").lower() == "true" for engine in ("DEEPSPEED", "FSDP")):
            raise UserError(f"The config of `accelerate launch` has chosen an engine, and so does {launch}. Keep one.")
        parallelism = cls.from_launch_file(find_launch(launch), processes, os.environ)
        if processes.count == 1 and not under_launcher():
            note_once("--launch starts no processes, so this one trains alone. For more, start it with torchrun.")
        return parallelism

    @classmethod
    def from_launch_file(
        cls, path: Path, processes: Processes | None = None, environment: Mapping[str, str] | None = None
    ) -> Self:
        """What the launcher has put in `environment` holds where the file is silent."""
        try:
            variables = {
                name: value for name, value in launcher_variables(read_launch_file(path)).items() if value != "no"
            }
            return cls._from_variables({**(environment or {}), **variables}, processes or Processes(), str(path))
        except UserError as error:
            raise UserError(str(error).replace("The launch file", str(path), 1)) from None

    @classmethod
    def _from_variables(cls, variables: Mapping[str, str], processes: Processes, name: str = "The launch file") -> Self:
        def get(variable: str, default: str = "") -> str:
            return variables.get(variable, default).lower()

        for variable, (accepted, what, remedy) in _REFUSED.items():
            value = get(variable, accepted[0])
            if value not in accepted:
                raise unsupported(what.format(value), remedy)
        settings: list[LaunchSetting] = []
        # Accelerate says "no" when a launch file says nothing, so that leaves the choice to the recipe.
        precision = get("ACCELERATE_MIXED_PRECISION", "no")
        if precision != "no":
            settings.append(LaunchSetting("precision", precision, "mixed_precision"))
        if get("ACCELERATE_DYNAMO_BACKEND", "no") != "no":
            settings.append(LaunchSetting("compile", True, "dynamo_backend"))
        steps: Any = get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")
        # A size of 1 is also what Accelerate says when a launch file says nothing.
        keys = ("dp_replicate_size", "dp_shard_size", "sp_size", "tp_size")
        sizes = [_count(key, get(f"PARALLELISM_CONFIG_{key.upper()}")) for key in keys]
        replicas, shard_size, sequence, tensor = (None if size == 1 else size for size in sizes)
        parallelism = cls(processes=processes)

        if get("ACCELERATE_USE_DEEPSPEED") == "true":
            config = read_deepspeed_config(variables, name)
            offloads = config.get("zero_optimization.offload_optimizer.device") == "cpu"
            if config.stage:
                parallelism = cls("deepspeed", processes, config.stage, offloads)
            parallelism = replace(parallelism, deepspeed=config)
            steps = config.count("gradient_accumulation_steps") or steps
            key = "train_micro_batch_size_per_gpu"
            if size := config.count(key):
                settings.append(LaunchSetting("micro_batch_size", size, key))
            for section, kind in list(config.precisions.items())[:1]:
                settings.append(LaunchSetting("precision", kind, f"{section}.enabled"))
        elif get("ACCELERATE_USE_FSDP") == "true":
            strategies = [get(f"FSDP_{name}", "true") for name in ("SHARDING_STRATEGY", "RESHARD_AFTER_FORWARD")]
            if unknown := [name for name in strategies if name not in _FSDP_STRATEGIES]:
                raise unsupported(f"FSDP's {unknown[0].upper()}", "Use FULL_SHARD or HYBRID_SHARD, or ddp.yaml.")
            hybrid, reshard = zip(*map(_FSDP_STRATEGIES.__getitem__, strategies), strict=True)
            parallelism = cls(
                "fsdp",
                processes,
                hybrid=bool(replicas) or (any(hybrid) and not shard_size),
                replicas=replicas,
                shard_size=shard_size,
                reshard_after_forward=all(reshard),
                activation_checkpointing=get("FSDP_ACTIVATION_CHECKPOINTING", "false") not in _OFF,
                sequence=sequence or 1,
                tensor=tensor or 1,
                expert=_expert_size(get("FSDP_AUTO_WRAP_POLICY")),
            )
        if parallelism.engine != "fsdp" and (
            shard_size or sequence or tensor or (replicas and parallelism.engine == "deepspeed")
        ):
            raise unsupported("a parallelism_config without FSDP", "Remove it, or set distributed_type to FSDP.")
        return replace(
            parallelism, train_settings=tuple(settings), accumulation_steps=_count("gradient_accumulation_steps", steps)
        )

    def check(self, recipe: Recipe | None) -> None:
        """Refuse, in one message, all that is wrong with the launch or contradicts the recipe in any of its stages.

        If nothing is, say what the launch has that goes unused.
        """
        file = self.deepspeed
        problems: list[LaunchProblem] = []
        if file:
            problems += map(LaunchProblem, [*file.problems(), *deepspeed_recipe.beyond_any_recipe(file)])
        if file and recipe:
            problems += deepspeed_recipe.disagreements(file, recipe)
        if recipe:
            for stage in recipe.resolved_stages():
                problems += self._settled(recipe.during(stage), stage.name)[1]
        refuse(self._file_name, problems)
        if file and recipe and (line := deepspeed_recipe.who_decides(file, recipe)):
            note_once(line)
        if file and not file.stage:
            note_once(f"{file.name} has no ZeRO stage, so nothing is sharded and the engine is DDP.")
        if file and file.unused:
            note_once(f"these keys of {file.name} have no effect here: {', '.join(file.unused)}.")

    def resolve(self, recipe: Recipe) -> Recipe:
        """A stage's recipe, with the `auto`s that this launch settles. A launch that contradicts it is refused."""
        recipe, problems = self._settled(recipe)
        refuse(self._file_name, problems)
        return recipe

    def blocks_per_process(self, recipe: Recipe) -> int:
        return -(-recipe.batch_blocks // self.mesh.data.count)

    @property
    def _file_name(self) -> str:
        return self.deepspeed.name if self.deepspeed else "The launch file"

    def _check_sizes(self) -> None:
        if self.replicas and self.processes.count % self.replicas:
            raise UserError(f"dp_replicate_size {self.replicas} doesn't divide {self.processes.count} processes.")
        split = " times ".join(
            f"{key} {n}" for key, n in (("sp_size", self.sequence), ("tp_size", self.tensor)) if n > 1
        )
        if self.shards % (self.sequence * self.tensor):
            raise UserError(
                f"The launch file has {split}, which doesn't divide the {self.shards} processes that share a model. "
                "Lower it, or start more."
            )
        if self.shards // self.tensor % self.expert:
            raise UserError(
                f"The launch file has ep={self.expert}{f' times tp_size {self.tensor}' if self.tensor > 1 else ''}, "
                f"which doesn't divide the {self.shards} processes that share a model. Lower it, or start more."
            )
        if self.shard_size not in (None, self.mesh.shard):
            raise UserError(
                f"dp_shard_size {self.shard_size} times dp_replicate_size {self.replicas or 1}"
                f"{f' times {split}' if split else ''} should be the number of processes, which is "
                f"{self.processes.count}. Change one of them."
            )

    def _settled(self, recipe: Recipe, stage: str | None = None) -> tuple[Recipe, list[LaunchProblem]]:
        """The launch may settle an `auto`, or repeat the recipe, but not contradict it.

        Where it does, the rest is checked with the launch's value, so that all the overrides work together.
        """
        self._check_sizes()
        problems = []
        if self.engine == "deepspeed" and recipe.optimizer.name == "muon":
            text = "optimizer.name muon needs whole matrices, which DeepSpeed splits."
            problems.append(LaunchProblem(f"{text} Use ddp.yaml or fsdp.yaml, or adamw."))
        if self.activation_checkpointing:
            recipe = recipe.with_train(gradient_checkpointing=True)
        for key, value, launch_key in self.train_settings:
            written = getattr(recipe.train, key)
            if written not in ("auto", value):
                text = f"train.{key} is {written}, but {launch_key} makes it {value}."
                problems.append(LaunchProblem(text, {f"train.{key}": "auto" if stage else value}))
            recipe = recipe.with_train(**{key: value})

        batch_key = f"stages.{stage}.batch_tokens" if stage else "train.batch_tokens"
        blocks = self.deepspeed.count("train_batch_size") if self.deepspeed else None
        if blocks and blocks != recipe.batch_blocks:
            text = f"it has train_batch_size {blocks}, but {batch_key} makes {recipe.batch_blocks} blocks."
            recipe = recipe.with_train(batch_tokens=blocks * recipe.data.block_size)
            problems.append(LaunchProblem(text, {batch_key: recipe.train.batch_tokens}))
        if self.accumulation_steps:
            recipe, problem = self._with_accumulation(recipe, self.accumulation_steps, batch_key)
            problems += [problem] if problem else []
        return recipe, problems

    def _with_accumulation(self, recipe: Recipe, steps: int, batch_key: str) -> tuple[Recipe, LaunchProblem | None]:
        """With a micro-batch size, the steps state a batch. Without one, they only choose that size."""
        blocks, given = self.blocks_per_process(recipe), recipe.train.micro_batch_size
        size = -(-blocks // steps) if given == "auto" else given
        needed, problem = -(-blocks // size), None
        text = (
            f"gradient_accumulation_steps is {steps}, but {batch_key} takes {needed} micro-batches of {size} blocks in "
            f"each of {self.processes.count} processes."
        )
        if needed != steps and given == "auto":
            note_once(f"{text} The recipe decides the batch.")
        elif needed != steps:
            problem = LaunchProblem(text, {batch_key: steps * size * self.mesh.data.count * recipe.data.block_size})
        return recipe.with_train(micro_batch_size=size), problem


def _expert_size(wrap_policy: str) -> int:
    """Accelerate 1.16 has no key for it, and drops any that it doesn't know, so `ep.yaml` gives it as this one."""
    name, _, size = wrap_policy.replace(" ", "").partition("=")
    if not (name.startswith("ep") or size):  # one of Accelerate's own
        return 1
    if name != "ep" or not size.isdecimal() or not int(size):
        raise UserError(f"The launch file has fsdp_auto_wrap_policy {wrap_policy}. To split experts, write it as ep=8.")
    return int(size)


def _count(key: str, value: Any) -> int | None:
    if value in (None, "", "auto"):
        return None
    if not str(value).isdecimal() or not int(value):
        raise UserError(f"The launch file has {key} {value}, which should be a whole number above 0, or auto.")
    return int(value)
