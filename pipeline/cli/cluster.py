"""`pipeline submit`."""

from typing import Annotated

import typer

from pipeline.cli.arguments import AsJson, Overrides, optional_recipe, print_json
from pipeline.errors import UserError
from pipeline.terminal.console import say

app = typer.Typer()


@app.command()
def submit(
    recipe: Annotated[
        str | None, typer.Argument(metavar="RECIPE", help="A recipe file or a shipped recipe. --check needs none.")
    ] = None,
    overrides: Overrides = None,
    nodes: Annotated[int, typer.Option(min=1, help="How many nodes.")] = 1,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=0, help="By default 1, or 0 with --prepare. 0 is one CPU process a node.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(help="Their kind, such as h100, to check that the job fits.")] = None,
    launch: Annotated[str, typer.Option(help="A launch file, by path or shipped name, or a DeepSpeed JSON.")] = "ddp",
    time: Annotated[str | None, typer.Option(help="The limit of each allocation, such as 12:00:00.")] = None,
    partition: Annotated[str | None, typer.Option(help="Slurm's partition.")] = None,
    account: Annotated[str | None, typer.Option(help="The account to charge.")] = None,
    sbatch: Annotated[
        list[str] | None, typer.Option(metavar="OPTION", help="Any other, as in --sbatch=--qos=high. Repeatable.")
    ] = None,
    srun: Annotated[
        list[str] | None, typer.Option(metavar="OPTION", help="One for srun, as in --srun=--cpu-bind=none. Repeatable.")
    ] = None,
    container: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="Run in this image, which has clm-pipeline installed.")
    ] = None,
    container_runtime: Annotated[
        str | None, typer.Option(help="pyxis, apptainer or singularity. By default apptainer for a .sif, else pyxis.")
    ] = None,
    container_python: Annotated[str | None, typer.Option(help="The image's Python. By default python3.")] = None,
    mount: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Mount this in the container, besides what the recipe names. Repeatable."),
    ] = None,
    setup: Annotated[
        list[str] | None,
        typer.Option(metavar="LINE", help="Bash to run first, such as 'module load cuda'. Repeatable."),
    ] = None,
    save_seconds: Annotated[
        int | None, typer.Option(min=1, help="Time to save before the limit. By default 180, or a quarter of --time.")
    ] = None,
    max_idle_starts: Annotated[int, typer.Option(min=1, help="Give up after this many starts with no progress.")] = 3,
    prepare: Annotated[bool, typer.Option("--prepare", help="Only tokenize, shared among the nodes.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Only run `pipeline check` on the allocation.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script, and write and queue nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Queue a run on Slurm. It saves and requeues itself at its time limit and on preemption."""
    from pipeline.cluster.container import Container
    from pipeline.cluster.request import JobRequest
    from pipeline.recipe import load_recipe

    if check:
        recipe, overrides = optional_recipe(recipe, overrides)
    loaded = load_recipe(recipe, overrides or ()) if recipe is not None else None
    image = None
    if container is not None:
        image = Container(container, container_runtime, container_python or Container.python, tuple(mount or ()))
    elif container_runtime or container_python or mount:
        raise UserError("--container-runtime, --container-python and --mount need --container IMAGE.")
    request = JobRequest(
        nodes=nodes,
        gpus=gpus_per_node,
        gpu=gpu,
        launch=launch,
        time=time,
        partition=partition,
        account=account,
        sbatch=tuple(sbatch or ()),
        setup=tuple(setup or ()),
        prepare=prepare,
        seconds_to_save=save_seconds,
        max_idle_starts=max_idle_starts,
        srun=tuple(srun or ()),
        container=image,
        check=check,
    )

    from pipeline.checking.defaults import default_recipe
    from pipeline.cluster import slurm

    if check and not loaded and overrides:
        loaded = default_recipe(request.gpus_per_node > 0, overrides)
    draft = slurm.draft_job(loaded, request)
    for warning in draft.warnings:
        say(f"warning: {warning}")
    if dry_run:
        print(draft.script, end="")
        return
    job_id = slurm.submit(draft)
    log, script, result = draft.submission.log(job_id), draft.submission.script, draft.submission.check_result
    if as_json:
        print_json({"job_id": job_id, "log": log, "script": script} | ({"result": result} if check else {}))
    else:
        print(f"Submitted job {job_id}.\nLog:    {log}\nScript: {script}")
        if check:
            print(f"Result: {result}")
