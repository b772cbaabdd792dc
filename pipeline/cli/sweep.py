"""`pipeline sweep`."""

from typing import Annotated

import typer

from pipeline.cli import experiment
from pipeline.cli.arguments import AsJson, Overrides, RecipeName, print_json

app = typer.Typer()


@app.command()
def sweep(
    recipe: RecipeName,
    overrides: Overrides = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,...", help="Values to try. Repeat it for a grid.")
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=1, help="Runs of each setting. Use 3 or more to tell a gap from noise.")
    ] = 1,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="DIR", help="By default the recipe's run_dir and -sweep.")
    ] = None,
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
    """Train a grid of settings over several seeds, and rank them. The same command carries on where it stopped."""
    request = experiment.slurm_request(submit, nodes, gpus_per_node, launch, time, partition, account, sbatch, setup)

    from pipeline.experiments.sweep import sweep
    from pipeline.report.summary import as_text

    result = sweep(recipe, overrides or (), vary=vary or (), seeds=seeds, output=output, jobs=jobs, submit=request)
    if as_json:
        print_json(result.as_json())
    else:
        print(f"\n{as_text(result.comparison)}\n\nReport: {result.report}")
        experiment.say_how_to_go_on(result.job_id, not result.is_complete and not result.failed)
    experiment.fail_for([run.recipe.run_dir for run in result.failed], result.report.parent)
