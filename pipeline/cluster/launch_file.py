"""A copy of an Accelerate config for a Slurm job."""

import json
from pathlib import Path

import yaml

from pipeline.cluster.submission import Submission
from pipeline.errors import UserError
from pipeline.launch.files import read_json
from pipeline.launch.parallelism import Parallelism, read_launch_file
from pipeline.model.model_parallel import check_launch
from pipeline.recipe import Recipe
from pipeline.runtime.processes import Processes
from pipeline.training.planned_model import planned_model

_PLACEMENT = ("num_machines", "num_processes", "machine_rank", "main_process_ip", "main_process_port", "gpu_ids")


def copy_for_job(
    path: Path, recipe: Recipe | None, on_gpus: bool, submission: Submission, processes: Processes
) -> dict[Path, str]:
    """The text of each file that the submission keeps. The engine's settings stay, and the job says where it runs."""
    config = {key: value for key, value in read_launch_file(path).items() if key not in _PLACEMENT}
    if on_gpus and (config["distributed_type"] == "MULTI_CPU" or config.get("use_cpu")):
        raise UserError(f"{path} trains on CPUs, and the job asks for GPUs. Pass --gpus-per-node 0, or --launch ddp.")
    files, parallelism = {}, Parallelism.from_launch_file(path, processes)
    parallelism.check(recipe)  # refuses now what `train` would refuse after the queue
    if recipe:
        recipe = parallelism.resolve(recipe)
        if parallelism.mesh.splits_model or recipe.train.precision == "fp8":
            model = planned_model(recipe)
            for stage in recipe.resolved_stages():
                check_launch(recipe.during(stage), model.during(stage), parallelism)
    if parallelism.engine == "ddp" and not parallelism.deepspeed:
        # In accelerate 1.16 the other two start one process, whatever is asked, and kill it 5 seconds after SIGTERM.
        config["distributed_type"] = "MULTI_GPU"
        config.pop("parallelism_config", None)  # which only repeats the number of processes, or was ignored
    elif parallelism.deepspeed:
        zero = config["deepspeed_config"] = dict(config.get("deepspeed_config") or {})
        zero["deepspeed_multinode_launcher"] = "standard"  # the others reach the nodes over ssh, and srun already has
        if name := zero.get("deepspeed_config_file"):
            files[submission.deepspeed] = json.dumps(read_json(Path(name)), indent=2) + "\n"
            zero["deepspeed_config_file"] = str(submission.deepspeed)
    config |= {"rdzv_backend": "static", "same_network": True}
    return files | {submission.launch: yaml.safe_dump(config, sort_keys=False)}
