"""What a job asks of Slurm, checked, and as `#SBATCH` directives."""

import math
import os
import re
from dataclasses import dataclass
from functools import cached_property

from pipeline.cluster.container import Container
from pipeline.errors import UserError
from pipeline.runtime.hardware import GPUS

_CPUS_PER_GPU = 4
_SAVE_SECONDS = 180
_REQUEUE_SECONDS = 15

_GPU_RESOURCE = re.compile(r"gpu(?::(?P<type>[^:]*[^:\d][^:]*))?(?::(?P<count>\d+))?")
# sbatch options that would break the job, and what to do instead.
_RESERVED = {
    **{name: f"Use submit's own --{name}" for name in ("nodes", "time")},
    **dict.fromkeys(("gpus", "gpus-per-task", "gpus-per-socket"), "Use --gpus-per-node, or --sbatch=--gres=gpu:TYPE:N"),
    **dict.fromkeys(("ntasks", "ntasks-per-node", "ntasks-per-gpu"), "The job has one task on each node"),
    **dict.fromkeys(("output", "open-mode"), "The log is kept in the run folder"),
    **dict.fromkeys(("array", "wrap"), "A submission is one run"),
    "signal": "Use --save-seconds",
    "chdir": "The job runs in the folder that it is submitted from",
}
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu", "exclusive")
_MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU", "SBATCH_EXCLUSIVE")
_RESERVED_FOR_SRUN = {
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu"), "The job has one task on each node"),
    **dict.fromkeys(("container-image", "container-workdir"), "Use --container"),
    "container-mounts": "Use --mount",
}


@dataclass(frozen=True)
class JobRequest:
    """The options of `pipeline submit`. Those that are None are worked out from the rest."""

    nodes: int = 1
    gpus: int | None = None
    """On each node."""
    gpu: str | None = None
    launch: str = "ddp"
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    sbatch: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    prepare: bool = False
    seconds_to_save: int | None = None
    max_idle_starts: int = 3
    srun: tuple[str, ...] = ()
    container: Container | None = None
    check: bool = False
    memory_gibibytes: int | None = None
    """Of host memory on each node, which `submit` works out. 0 is all that a node has, and None asks for nothing."""

    def __post_init__(self) -> None:
        for flag, options, example, reserved in (
            ("--sbatch", self.sbatch, "--qos=high", _RESERVED),
            ("--srun", self.srun, "--cpu-bind=none", _RESERVED_FOR_SRUN),
        ):
            for option in options:
                if not re.fullmatch(r"--[a-z][a-z-]*(=.*)?", option, re.DOTALL) or " --" in option:
                    raise UserError(f"{flag} takes one long option at a time, as in {flag}={example}, not {option!r}.")
                if remedy := reserved.get(_name(option)):
                    raise UserError(f"{flag} can't set --{_name(option)}. {remedy}.")
        if self.prepare and self.check:
            raise UserError("--prepare and --check are separate jobs. Submit one at a time.")
        names = [gpu.name for gpu in GPUS]
        if self.gpu not in (None, *names):
            raise UserError(f"--gpu {self.gpu} is not one of {', '.join(names)}. Leave it out for any other GPU.")
        if self.gpus not in (None, self.gpus_per_node):
            raise UserError(f"--gpus-per-node is {self.gpus}, but --sbatch asks for {self.gpus_per_node}. Keep one.")
        if self.warning_seconds >= self._limit_seconds and not self.check:
            raise UserError(
                f"--time {self.time} leaves no time to work: the last {self.warning_seconds} seconds are for saving. "
                "Raise --time, or lower --save-seconds."
            )

    @property
    def gpus_per_node(self) -> int:
        if self._gpu_option:
            return int(self._gpu_option["count"] or 1)
        return self.gpus if self.gpus is not None else 0 if self.prepare else 1

    @property
    def gpu_name(self) -> str | None:
        """`--gpu`, or else the type that Slurm is asked for, where the site's name for it is also ours."""
        asked = (self._gpu_option["type"] or "").lower().replace("_", "-") if self._gpu_option else None
        return self.gpu or next((gpu.name for gpu in GPUS if gpu.name == asked), None)

    @property
    def processes(self) -> int:
        return self.nodes * max(1, self.gpus_per_node)

    @property
    def cores_per_node(self) -> int | None:
        """None if the job takes whole nodes."""
        for name, times in (("cpus-per-task", 1), ("cpus-per-gpu", self.gpus_per_node)):
            if counts := [int(value) for value in self._values(name) if value.isdecimal()]:
                return counts[-1] * times
        return _CPUS_PER_GPU * self.gpus_per_node or None

    @property
    def partitions(self) -> list[str]:
        """Those that the job may run in. Empty for the cluster's default."""
        named = self.partition or os.environ.get("SBATCH_PARTITION")
        return self._values("partition") or (named.split(",") if named else [])

    @property
    def chose_memory(self) -> bool:
        in_options = any(_name(option) in _MEMORY_OPTIONS for option in self.sbatch)
        # srun's --exclusive is about a step's cores, and not about nodes.
        in_options |= any(_name(option) in _MEMORY_OPTIONS for option in self.srun if _name(option) != "exclusive")
        return in_options or any(name in os.environ for name in _MEMORY_VARIABLES)

    @property
    def save_seconds(self) -> int:
        """What the processes get, after SIGTERM, to end their step and write a checkpoint."""
        return self.seconds_to_save or int(min(_SAVE_SECONDS, self._limit_seconds / 4))

    @property
    def warning_seconds(self) -> int:
        """How long before the time limit SIGTERM comes. A job that fails to save still has time to requeue."""
        return self.save_seconds + _REQUEUE_SECONDS

    def directives(self, job_name: str, log_pattern: str) -> list[str]:
        """`options`, as the script spells them."""
        return [_quoted(option) for option in self.options(job_name, log_pattern)]

    def options(self, job_name: str, log_pattern: str) -> list[str]:
        """For sbatch. The user's own come last, and so override ours."""
        gpus = self.gpus_per_node
        chose_cpus = any(_name(option).startswith("cpus-per-") for option in self.sbatch)
        ours = [f"gpu:{gpus}"] if gpus and not self._gpu_option else []
        values = {
            "job-name": job_name,
            "output": log_pattern,
            "open-mode": "append",
            "account": self.account,
            "partition": self.partition,
            "time": self.time,
            "nodes": self.nodes,
            "ntasks-per-node": 1,
            "gres": ",".join([*ours, *self._values("gres")]) or None,  # a second --gres would replace the first
            "cpus-per-task": _CPUS_PER_GPU * gpus if gpus and not chose_cpus else None,
            "signal": None if self.check else f"TERM@{self.warning_seconds}",
        }
        options = [f"--{name}={value}" for name, value in values.items() if value is not None]
        flags = ["--no-requeue" if self.check else "--requeue"]
        if not gpus and not chose_cpus:
            flags.append("--exclusive")
        others = [option for option in self.sbatch if _name(option) != "gres"]
        return [*options, *memory_option(self.memory_gibibytes), *flags, *others]

    @cached_property
    def _gpu_option(self) -> re.Match[str] | None:
        resources = [*self._values("gres"), *(f"gpu:{value}" for value in self._values("gpus-per-node"))]
        return next(filter(None, map(_GPU_RESOURCE.fullmatch, resources)), None)

    def _values(self, name: str) -> list[str]:
        lists = [option.partition("=")[2] for option in self.sbatch if _name(option) == name]
        return [value for values in lists for value in values.split(",")]

    @cached_property
    def _limit_seconds(self) -> float:
        if self.time is None or self.time.lower() in ("unlimited", "infinite"):
            return math.inf
        if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", self.time)):
            raise UserError(f"--time {self.time} is not a Slurm time. Write minutes, HH:MM:SS or DAYS-HH:MM:SS.")
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
        return 60 * math.ceil(seconds / 60) or math.inf  # Slurm rounds up to minutes, and 0 is no limit


def memory_option(gibibytes: int | None) -> list[str]:
    if gibibytes is None:
        return []
    return [f"--mem={gibibytes}G" if gibibytes else "--mem=0"]


def _name(option: str) -> str:
    return option.removeprefix("--").partition("=")[0]


def _quoted(option: str) -> str:
    """sbatch reads a directive itself: it knows quotes, backslashes and `#`, and expands nothing."""
    name, _, value = option.partition("=")
    if re.search(r"[\n\r]", value):
        raise UserError(f"Slurm can't take a line break in {name}, which is {value!r}. Remove it.")
    if re.fullmatch(r"[\w@%+=:,./-]*", value):
        return option
    escaped = re.sub(r'(["\\])', r"\\\1", value)
    return f'{name}="{escaped}"'
