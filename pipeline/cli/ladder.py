"""`pipeline ladder`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli import experiment
from pipeline.cli.arguments import AsJson, Overrides, RecipeName, print_json
from pipeline.errors import RunFailed

app = typer.Typer()


@app.command()
def ladder(
    recipe: RecipeName,
    overrides: Overrides = None,
    budget: Annotated[float, typer.Option(help="The share of the recipe's FLOPs that all the rungs may take.")] = 0.25,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="DIR", help="By default the recipe's run_dir and -ladder.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the rungs and their FLOPs, and stop.")] = False,
    jobs: experiment.Jobs = None,
    submit: experiment.Submit = False,
    nodes: experiment.Nodes = None,
    gpus_per_node: experiment.Gpus = None,
    launch: experiment.Text = None,
    time: experiment.Text = None,
    partition: experiment.Text = None,
    account: experiment.Text = None,
    sbatch: experiment.Texts = None,
    setup: experiment.Texts = None,
    as_json: AsJson = False,
) -> None:
    """Forecast a recipe's final loss from smaller, shorter runs. The same command carries on where it stopped."""
    request = experiment.slurm_request(submit, nodes, gpus_per_node, launch, time, partition, account, sbatch, setup)

    from pipeline.experiments.ladder import ladder
    from pipeline.report.ladder import as_text

    result = ladder(recipe, overrides or (), budget=budget, output=output, jobs=jobs, submit=request, dry_run=dry_run)
    if as_json:
        print_json(result.as_json())
    elif dry_run:
        print(as_text(result))
    else:
        print(f"\n{as_text(result)}\n\nReport: {result.report}")
        experiment.say_how_to_go_on(result.job_id, not result.complete and not result.failed)
    experiment.fail_for(result.failed, Path(result.report).parent)
    if result.complete and not result.forecast and not dry_run:
        raise RunFailed("Too many rungs diverged for a forecast. Lower the learning rate, and choose another --output.")
