"""What `submit` checks and writes, which needs no Slurm."""

import json
import math
import sys
from pathlib import Path

import pytest
import yaml

from pipeline import UserError, load_recipe
from pipeline.cluster.container import Container
from pipeline.cluster.environment import for_sbatch
from pipeline.cluster.plan import make_plan
from pipeline.cluster.request import JobRequest
from pipeline.cluster.slurm import draft_job, submit
from pipeline.data import corpus
from pipeline.recipe.shipped import LAUNCH, shipped
from pipeline.training.tracker_packages import PACKAGES
from tests.cluster.private_cluster import write_program
from tests.runs_for_tests import EXPERTS, run_command, train_here

pytestmark = pytest.mark.usefixtures("project")


def draft(*overrides, **options):
    return draft_job(load_recipe("recipe.yaml", overrides), JobRequest(**options))


def write_sbatch(text, monkeypatch):
    write_program("sbatch", text, monkeypatch)
    write_program("scontrol", "echo PartitionName=main Default=YES MaxMemPerNode=UNLIMITED", monkeypatch)


def kept_launch(job):
    return yaml.safe_load(job.files[job.submission.launch])


@pytest.mark.slow
def test_a_dry_run_prints_the_script_and_writes_nothing():
    options = ["--nodes=4", "--gpus-per-node=8", "--time=12:00:00", "--account=lab", "--partition=big"]
    before = set(Path().rglob("*"))
    command = ["-m", "pipeline", "submit", "recipe.yaml", *options, "--setup=module load cuda"]
    done = run_command([sys.executable, *command, "--dry-run"])

    lines = done.stdout.splitlines()
    assert lines[0] == "#!/bin/bash"
    wanted = ["--nodes=4", "--gres=gpu:8", "--time=12:00:00", "--account=lab", "--partition=big"]
    assert {*(f"#SBATCH {option}" for option in wanted), "module load cuda"} <= set(lines)
    assert "--num_machines 4 --num_processes 32 " in done.stdout
    assert "warning: Still missing: the tokens of corpus." in done.stderr
    assert set(Path().rglob("*")) == before


@pytest.mark.slow
def test_paths_reach_the_job_as_text(project, monkeypatch):
    folder = project / 'it\'s "a" $(touch oops) `touch oops` {{ 1 }} %j\nb'
    folder.mkdir()
    (folder / "corpus.txt").write_text("words")
    recipe = load_recipe("recipe.yaml", [f"run_dir={project}/$run 'x'", f"data.cache_dir={folder}/cache"])
    report = 'printf "%s\\0" "$PWD" "$PIPELINE_CACHE" "$3"'
    monkeypatch.setattr(sys, "executable", str(write_program("py $thon", report, monkeypatch)))
    monkeypatch.chdir(folder)
    script = draft_job(recipe, JobRequest(prepare=True)).script

    seen = run_command(["bash"], input=script, cwd=project).stdout.split("\0")
    assert seen == [str(folder), f"{folder}/cache", f"{project}/$run 'x'/slurm/1", ""]
    assert not list(project.rglob("oops"))


@pytest.mark.parametrize("name", ["two\nlines", "back\\slash"])
def test_a_run_dir_that_slurm_cannot_log_to_is_refused(name):
    with pytest.raises(UserError, match="line break or a backslash"):
        draft(f"run_dir={name}")


@pytest.mark.slow
def test_a_later_submit_leaves_the_files_of_a_queued_job_alone(monkeypatch):
    write_sbatch("echo '41;north'", monkeypatch)
    first = draft("optimizer.lr=1e-3", "data.sources.0.name=$a 'b'\n%c", launch="zero2")
    assert submit(first) == "41"
    second = draft("optimizer.lr=2e-3")
    submit(second)

    assert {path: path.read_text() for path in first.files} == first.files
    kept = [load_recipe(job.submission.recipe) for job in (first, second)]
    assert [recipe.optimizer.lr for recipe in kept] == [1e-3, 2e-3]
    assert kept[0].data.sources[0].name == "$a 'b'\n%c"


def memory_lines(script):
    return [line for line in script.splitlines() if line.startswith("#SBATCH --mem")]


def test_a_job_asks_for_the_host_memory_that_plan_finds():
    large = "model={n_layer: 32, n_head: 32, n_embd: 4096}"
    planned = make_plan(load_recipe("recipe.yaml", [large]), 8, launch="zero3", gpus_per_node=4).host_memory_bytes
    job = draft(large, nodes=2, gpus=4, launch="zero3")
    assert memory_lines(job.script) == [f"#SBATCH --mem={math.ceil(planned / 2**30)}G"]
    assert memory_lines(draft(gpus=0).script) == ["#SBATCH --mem=0"]  # It has whole nodes.


@pytest.mark.parametrize("choice", ["--mem=3G", "--mem-per-cpu=1G", "--mem-per-gpu=9G", "--exclusive"])
def test_a_users_own_choice_of_memory_is_the_only_one(choice):
    options = draft(sbatch=(choice,)).options
    assert [option for option in options if option.startswith(("--mem", "--exclusive"))] == [choice]


@pytest.mark.parametrize(
    ("refused", "kept"), [("--mem=*G", ["#SBATCH --mem=0"]), ("--mem=*", [])], ids=["small nodes", "forbidden"]
)
def test_memory_that_slurm_refuses_is_given_up_with_a_warning(refused, kept, monkeypatch, capsys):
    refusal = "echo 'Memory specification can not be satisfied' >&2; exit 1"
    write_sbatch(f"for each; do case $each in {refused}) {refusal};; esac; done; echo 7", monkeypatch)
    job = draft()
    assert submit(job) == "7"
    assert memory_lines(job.submission.script.read_text()) == kept
    assert "doesn't allow --mem=" in capsys.readouterr().err


def test_a_job_that_may_have_been_queued_is_not_submitted_again(monkeypatch):
    write_sbatch("echo >> tries; echo 'Socket timed out on send/recv operation' >&2; exit 1", monkeypatch)
    with pytest.raises(UserError, match="Socket timed out"):
        submit(draft())
    assert Path("tries").read_text() == "\n"


def test_an_enclosing_jobs_variables_are_left_behind_and_the_users_go_along():
    names = "SLURM_CONF SLURM_JWT SLURM_CLUSTERS SBATCH_ACCOUNT SBATCH_MEM_PER_NODE NCCL_DEBUG"
    users = dict.fromkeys(names.split(), "1")
    names = (
        "SLURM_JOB_ID SLURM_CPU_BIND SLURM_CPU_BIND_LIST SLURM_MEM_BIND SBATCH_MEM_BIND SLURM_MEM_PER_CPU SLURM_GPUS "
        "SLURM_EXPORT_ENV SLURM_RESTART_COUNT SRUN_CPUS_PER_TASK SLURMD_NODENAME PMI_SIZE CUDA_VISIBLE_DEVICES "
        "_SLURM_SPANK_OPTION_pyxis_container_image"
    )
    assert for_sbatch(users | dict.fromkeys(names.split(), "1")) == users
    on_a_login_node = users | {"SLURM_CPU_BIND": "none", "SBATCH_MEM_BIND": "local"}
    assert for_sbatch(on_a_login_node) == on_a_login_node


def test_without_slurm_submit_says_so_and_writes_nothing(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="no sbatch here"):
        submit(draft())
    assert not Path("run").exists()


def test_the_job_goes_offline_once_nothing_is_missing():
    assert "HF_HUB_OFFLINE" not in draft().script
    corpus.prepare(load_recipe("recipe.yaml").data)
    assert draft().warnings == []
    assert "export HF_HUB_OFFLINE=1" in draft().script


def test_everything_that_needs_the_network_is_named():
    [warning] = draft("data.tokenizer=nobody/words", "model.init_from=nobody/weights").warnings
    assert "the tokenizer nobody/words, the tokens of corpus, the model nobody/weights" in warning


def test_a_job_that_will_not_fit_is_warned_of_by_its_gpu_and_engine():
    corpus.prepare(load_recipe("recipe.yaml").data)
    large = "model={n_layer: 32, n_head: 32, n_embd: 4096}"  # 6.4B parameters, at 16 bytes each
    [warning] = draft(large, sbatch=("--gres=gpu:h100:8",)).warnings
    assert "h100" in warning
    assert draft(large, sbatch=("--gres=gpu:h100:8",), launch="zero3").warnings == []


def test_a_run_is_checked_against_its_folder_before_it_queues():
    with pytest.raises(UserError, match="would take in the files of run_dir"):
        draft("data.sources=.")
    train_here("train.stop_at_step=2")
    Path("corpus.txt").unlink()  # the store stands in for it
    assert draft().warnings == []
    assert draft("run_dir=branch", "train.branch_from=run").warnings == []
    with pytest.raises(UserError, match="holds a different run: seed was 0 and is now 1"):
        draft("seed=1")
    Path("run/STOP").touch()
    assert draft().warnings == ["run/STOP will stop the job after one step. Delete it to train on."]
    Path("run/STOP").unlink()
    train_here()
    with pytest.raises(UserError, match="already finished"):
        draft()


@pytest.mark.parametrize("name", shipped(LAUNCH))
def test_a_shipped_launch_file_keeps_its_engine(name):
    original = yaml.safe_load(shipped(LAUNCH)[name].read_text())
    kept = kept_launch(draft(*EXPERTS * (name == "ep"), launch=name, nodes=2))
    assert kept.get("fsdp_config") == original.get("fsdp_config")
    assert kept["distributed_type"] == original["distributed_type"]
    assert kept.get("deepspeed_config") == original.get("deepspeed_config")


def test_a_users_launch_file_keeps_its_settings_and_loses_its_placement():
    Path("zero.json").write_text('{"zero_optimization": {"stage": 3}}')
    zero = {"deepspeed_config_file": "zero.json", "deepspeed_multinode_launcher": "pdsh"}
    mine = {"distributed_type": "DEEPSPEED", "deepspeed_config": zero, "debug": True, "gpu_ids": "6,7"}
    Path("mine.json").write_text(json.dumps(mine))
    job = draft(launch="mine.json", nodes=2)

    kept = kept_launch(job)
    assert kept["debug"] is True and "gpu_ids" not in kept
    assert kept["deepspeed_config"]["deepspeed_multinode_launcher"] == "standard"
    copy = job.files[Path(kept["deepspeed_config"]["deepspeed_config_file"])]
    assert json.loads(copy) == {"zero_optimization": {"stage": 3}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("distributed_type: MEGATRON_LM", "MEGATRON_LM, which is not supported"),
        ("distributed_type: MULTI_CPU", "Pass --gpus-per-node 0"),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: gone.json}",
            "gone.json, which is not a file",
        ),
        ("fsdp_config:\n\tfsdp_version: 2", "line 2: not valid YAML.*tabs"),
        ("distributed_type:\nfsdp_config: {}", "not an Accelerate config"),
        ("distributed_type: fsdp", "one of NO, MULTI_CPU, MULTI_GPU, FSDP"),
        ("seed: 0", "not an Accelerate config"),
    ],
)
def test_a_launch_file_that_would_fail_is_refused_before_it_queues(text, message):
    Path("mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        draft(launch="mine.yaml")


def test_muon_under_deepspeed_is_refused_before_it_queues():
    with pytest.raises(UserError, match=r"Use ddp\.yaml"):
        draft("optimizer.name=muon", launch="zero2")


def test_a_tracker_is_refused_before_it_queues_exactly_if_accelerate_would_drop_it():
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    assert PACKAGES.keys() == LOGGER_TYPE_TO_CLASS.keys()
    installed = set(map(str, get_available_trackers()))
    draft(f"trackers=[{', '.join(installed)}]")
    for name in PACKAGES.keys() - installed:
        with pytest.raises(UserError, match=f"pip install {name}"):
            draft(f"trackers={name}")
    with pytest.raises(UserError, match="wnadb is not one of"):
        draft("trackers=wnadb")


def srun_arguments(job, monkeypatch):
    write_program("srun", 'printf "%s\\0" "$@"', monkeypatch)
    monkeypatch.setenv("PIPELINE_HOST", "node1")
    return run_command(["bash"], input=job.script).stdout.split("\0")[3:-1]


@pytest.mark.slow
@pytest.mark.parametrize("image", ["it's $mine.sif", "registry.example#lab/torch:1"])
def test_a_container_gets_the_jobs_files_at_the_same_paths(image, project, tmp_path_factory, monkeypatch):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "texts").mkdir()
    (outside / "texts/a.txt").write_text("words")
    Path("it's $mine.sif").touch()
    for name in ("HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", str(project / "hf"))
    container = Container(image, mounts=("corpus.txt:/inside:ro",))
    settings = (f"data.sources={outside}/texts/*.txt", f"run_dir={outside}/run")
    job = draft(*settings, check=True, container=container, srun=("--comment=a $b",))

    mounts = [f"{path}:{path}" for path in sorted([project, outside / "run", outside / "texts"])]
    mounts = ",".join([*mounts, f"{project}/corpus.txt:/inside:ro"])
    apptainer = ["apptainer", "exec", "--nv", f"--bind={mounts}", f"--pwd={project}", f"{project}/{image}"]
    pyxis = [f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={project}"]
    *arguments, task = srun_arguments(job, monkeypatch)
    assert arguments == ["--comment=a $b", *(apptainer if image.endswith(".sif") else pyxis), "bash", "-c"]
    assert '"$PIPELINE_CONTAINER_PYTHON"' in task and (outside / "run").is_dir()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Container("gone.sif"), "no image at 'gone.sif'"),
        (lambda: Container("ubuntu", runtime="docker"), "not one of pyxis"),
        (lambda: Container("ubuntu", mounts=("gone",)), "one path that exists"),
        (lambda: Container("ubuntu").srun_arguments([Path("/a,b")], False), "can't mount '/a,b'"),
        (lambda: JobRequest(srun=("--ntasks=8",)), "one task on each node"),
        (lambda: JobRequest(srun=("-v",)), "one long option"),
        (lambda: JobRequest(check=True, prepare=True), "separate jobs"),
        (lambda: draft_job(None, JobRequest()), "Name a recipe"),
    ],
)
def test_options_that_would_fail_on_the_nodes_are_refused(attempt, message):
    with pytest.raises(UserError, match=message):
        attempt()


def test_a_check_takes_any_run_folder_or_no_recipe_and_never_requeues():
    Path("run/model").mkdir(parents=True)
    with_recipe, without = draft(check=True), draft_job(None, JobRequest(check=True, nodes=4, gpus=8, launch="zero2"))
    output = """--output "$PIPELINE_SUBMISSION/check.json"'\n"""
    assert with_recipe.script.endswith(f'-m pipeline check "$PIPELINE_SUBMISSION/recipe.yaml" {output}')
    assert without.script.endswith(f"-m pipeline check {output}") and "--num_processes 32 " in without.script
    assert with_recipe.warnings == without.warnings == []  # though the data is not prepared
    for job in (with_recipe, without):
        assert "#SBATCH --no-requeue" in job.script and "supervisor" not in job.script
