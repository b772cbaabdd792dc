"""`submit`: from a recipe and a request to a script, and from the script to a queued job."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
from huggingface_hub import constants as hub

from pipeline.checking.defaults import default_recipe
from pipeline.cluster import container, job_memory, preflight
from pipeline.cluster.environment import CLASHING_VARIABLES, for_sbatch
from pipeline.cluster.launch_file import copy_for_job
from pipeline.cluster.plan import fit_warning
from pipeline.cluster.request import JobRequest, memory_option
from pipeline.cluster.submission import Submission
from pipeline.errors import UserError
from pipeline.filesystem.atomic import write_text
from pipeline.launch.parallelism import find_launch
from pipeline.recipe import Recipe, dump_recipe
from pipeline.recipe.shipped import LAUNCH
from pipeline.runs.folder import RunFolder
from pipeline.runtime.processes import Processes
from pipeline.store.cache import Cache
from pipeline.terminal.console import say
from pipeline.training import refusals
from pipeline.training.tracker_packages import check_trackers

_TEMPLATE = LAUNCH / "slurm.sbatch.jinja"


@dataclass(frozen=True)
class JobDraft:
    """A job that is checked and written out, in memory only."""

    submission: Submission
    files: dict[Path, str]
    warnings: list[str]
    options: Sequence[str] = ()
    """The script's directives again, for the command line: `SBATCH_*` variables override a directive, and not that."""
    memory_gibibytes: int | None = None
    """What `options` ask for on each node, unless the user has chosen."""
    partitions: Sequence[str] = ()

    @property
    def script(self) -> str:
        return self.files[self.submission.script]


def draft_job(recipe: Recipe | None, request: JobRequest) -> JobDraft:
    """Only a check needs no recipe."""
    has_recipe = recipe is not None
    if recipe is None:
        if not request.check:
            raise UserError("Name a recipe to submit. Only --check needs none.")
        recipe = default_recipe(request.gpus_per_node > 0)
    run = RunFolder(Path(recipe.run_dir))
    submission = Submission.next_in(run)
    # A directive is one line, and a backslash in --output is dropped and turns off the job id's substitution.
    if re.search(r"[\n\r\\]", str(submission.path)):
        raise UserError(
            f"Slurm can't write a log under {str(run.path.absolute())!r}, which has a line break or a backslash. "
            "Choose another run_dir."
        )
    files = {submission.recipe: dump_recipe(recipe)} if has_recipe else {}
    warnings = [
        f"Ignoring {name} in the environment, which would change the job. Use submit's options."
        for name in filter(CLASHING_VARIABLES.fullmatch, os.environ)
    ]
    if request.prepare:
        origin = refusals.check_run(recipe)
        if not request.container:  # which may have code that isn't here. The job checks again, before it tokenizes
            refusals.check_training(recipe, origin, may_download=False)
    elif not request.check:
        preflight.refuse_hopeless_run(recipe, run)
        if not request.container:  # which has packages of its own
            check_trackers(recipe.trackers)
        if run.stop_file.exists():
            warnings.append(f"{run.stop_file} will stop the job after one step. Delete it to train on.")
    if not request.prepare:
        launch = find_launch(request.launch)
        processes = Processes(0, request.processes, request.processes // request.nodes)
        files |= copy_for_job(launch, recipe if has_recipe else None, request.gpus_per_node > 0, submission, processes)
        on_gpus = request.processes, request.gpu_name, launch, request.gpus_per_node
        too_large = fit_warning(recipe, *on_gpus) if has_recipe and request.gpus_per_node else None
        if too_large:
            warnings.append(too_large)
    missing = [] if request.check else preflight.missing(recipe)
    if missing and not request.prepare:
        warnings.append(
            f"Still missing: {', '.join(missing)}. The job will spend its own time on that, and needs a network for "
            "anything from the Hub. Run `pipeline prepare` here first, with the same recipe and overrides."
        )
    memory = job_memory.gibibytes_to_ask(recipe, request, must_tokenize=bool(missing))
    request = replace(request, memory_gibibytes=memory)
    name = run.path.absolute().name
    if request.prepare:
        name += "-prepare"
    if request.check and has_recipe:
        name += "-check"
    files[submission.script] = _render(recipe, request, submission, name, has_recipe, offline=not missing)
    return JobDraft(
        submission, files, warnings, request.options(name, submission.log_pattern), memory, request.partitions
    )


def submit(draft: JobDraft) -> str:
    """Keep the draft's files, queue its script, and return the job's id. A refused job leaves no files."""
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Submit from a Slurm login node, or see the script with --dry-run.")
    draft.submission.path.mkdir(parents=True)
    for gibibytes in job_memory.requests_to_try(draft.memory_gibibytes, draft.partitions):
        done = _sbatch(_with_memory(draft, gibibytes))
        # After another error, such as a timeout, the job may be queued all the same.
        if not (done.returncode and job_memory.may_be_about_memory(done.stderr)):
            break
    if done.returncode:
        shutil.rmtree(draft.submission.path)
        raise UserError(f"Slurm refused the job. Check the options; --dry-run shows the script.\n{done.stderr.strip()}")
    if gibibytes != draft.memory_gibibytes:
        [asked], [taken] = memory_option(draft.memory_gibibytes), memory_option(gibibytes) or ["its default memory"]
        say(f"warning: The cluster doesn't allow {asked}, so the job has {taken}, which may be too little.")
    sys.stderr.write(done.stderr)
    return done.stdout.split()[-1].partition(";")[0]  # JOB or JOB;CLUSTER, after anything that a site's wrapper prints


def _sbatch(draft: JobDraft) -> subprocess.CompletedProcess[str]:
    for path, text in draft.files.items():
        write_text(path, text)
    command = ["sbatch", "--parsable", *draft.options, str(draft.submission.script)]
    return subprocess.run(command, capture_output=True, text=True, env=for_sbatch(os.environ))


def _with_memory(draft: JobDraft, gibibytes: int | None) -> JobDraft:
    """In its options, and in the script that is kept."""
    if gibibytes == draft.memory_gibibytes:
        return draft
    [old], new = memory_option(draft.memory_gibibytes), memory_option(gibibytes)
    script = draft.script.replace(f"#SBATCH {old}\n", "".join(f"#SBATCH {option}\n" for option in new), 1)
    options = [*new, *(option for option in draft.options if option != old)]
    return replace(draft, files=draft.files | {draft.submission.script: script}, options=options)


def _render(
    recipe: Recipe, request: JobRequest, submission: Submission, name: str, has_recipe: bool, offline: bool
) -> str:
    jinja = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    jinja.filters["quote"] = lambda value: shlex.quote(str(value))
    srun, mounted = list(request.srun), []
    if request.container:
        mounted = container.written_folders(recipe)
        paths = [*mounted, *container.read_paths(recipe)]
        srun += request.container.srun_arguments(paths, request.gpus_per_node > 0)
    return jinja.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        directives=request.directives(name, submission.log_pattern),
        directory=Path.cwd(),
        hub_home=Path(hub.HF_HOME).absolute(),
        cache=Cache(recipe.data.cache_dir).root,
        has_recipe=has_recipe,
        mounted=mounted,
        offline=offline,
        python=sys.executable,
        request=request,
        srun=srun,
        submission=submission,
    )
