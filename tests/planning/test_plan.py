import json
import shlex
import sys
from pathlib import Path

import pytest
import torch

from pipeline import UserError, load_recipe
from pipeline.cluster.launch_file import copy_for_job
from pipeline.cluster.plan import command_for, fit_warning, make_plan, ways_to_fit
from pipeline.cluster.submission import Submission
from pipeline.launch.parallelism import Parallelism, layout_sizes
from pipeline.recipe.shipped import LAUNCH
from pipeline.runtime.processes import Processes
from pipeline.training.autotune import autotune
from tests.runs_for_tests import model_config, pipeline_command, run_command, train_here


def test_the_plan_of_gpt2_small_needs_no_network_or_data(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    arguments = ["plan", "gpt2-small", "--gpus", "8", "--gpu", "H100", "--price", "2", "--json"]
    done = run_command([sys.executable, "-m", "pipeline", *arguments])
    plan = json.loads(done.stdout)
    assert (plan["parameters"], plan["steps"], plan["store_bytes"]) == (124_439_808, 19074, 2 * 10**10)
    assert plan["flops_per_token"] == 6 * (12 * 12 * 768**2 + 50257 * 768) + 12 * 12 * 768 * 1024
    assert plan["cost"] == pytest.approx(16 * plan["hours"])
    assert plan["memory_bytes"] == sum(plan["chosen"]["memory"].values())
    assert plan["active_parameters"] == plan["parameters"]
    assert plan["host_memory_bytes"] > plan["checkpoint_bytes"]


def test_time_matches_llm_cs_published_run_given_its_published_mfu():
    """Its GPT-2 124M takes 10B tokens at 300 ms a step on 8 A100s, which is 94 minutes, and reports an MFU of 60%."""
    assert 60 * make_plan(load_recipe("gpt2-small"), 8, "a100", mfu=0.6).hours == pytest.approx(94, rel=0.05)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed only on Linux")
def test_memory_and_traffic_are_those_counted_in_one_process_of_1024():
    """On gpt-6.7b's first layers. The benchmark fails if `plan` is off by 10% in memory, or 2% in bytes sent."""
    benchmark = Path(__file__).parents[2] / "benchmarks/sharding.py"
    table = run_command([sys.executable, benchmark, "plan", "model.n_layer=4", "--launch", "hsdp", "zero3:4"]).stdout
    assert "`hsdp` x 1,024" in table and "`zero3` x 4" in table


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed only on Linux")
def test_so_are_those_of_a_long_context_whose_activations_eight_processes_share():
    benchmark = Path(__file__).parents[2] / "benchmarks/sharding.py"
    narrow = "model={n_layer: 3, n_head: 16, n_embd: 1024, n_inner: 3584, vocab_size: 2048}"
    model = "--recipe", "llama-1b", narrow, "model.n_kv_head=8", "data.block_size=131072"
    launches = "--launch", "fsdp:8", "sp=8:8", "tp=2,sp=4:8"
    rows = run_command([sys.executable, benchmark, "plan", *model, *launches]).stdout.splitlines()[-3:]
    whole, shared, _ = (float(row.split()[-3]) for row in rows)
    assert whole / 8 < shared < whole / 6


QWEN3_235B = (
    "model={architecture: qwen3_moe, n_layer: 94, n_head: 64, n_kv_head: 4, head_dim: 128, n_embd: 4096, "
    "n_inner: 1536, vocab_size: 151936, config: {num_experts: 128}}"
)


def test_with_fewer_blocks_than_gpus_a_layout_that_leaves_none_idle_is_chosen():
    recipe = load_recipe("llama-135m", ["model.n_head=8", "model.n_kv_head=2", "train.batch_tokens=8192"])
    plan, unsplit = make_plan(recipe, 8), make_plan(recipe, 8, launch="ddp")
    assert (plan.chosen.launch, unsplit.chosen.busy) == ("tp=2", 0.5)
    assert 1.3 < plan.tokens_per_second / unsplit.tokens_per_second < 2  # so short a step waits for the links
    assert f"{LAUNCH}/tp.yaml --num_processes 8 --parallelism_config_tp_size=2" in command_for(plan, ["r"])


def test_experts_are_split_and_replicated_where_that_fits_or_is_faster():
    recipe = load_recipe("olmoe-1b-7b", ["stages=[]", "train.steps=10"])
    assert any(option.launch.startswith("ep=") for option in make_plan(recipe, 8).options)
    whole, split = (make_plan(recipe.with_train(micro_batch_size=1), 8, launch=name) for name in ("fsdp", "ep=8"))
    assert split.chosen.sent_bytes < whole.chosen.sent_bytes / 3
    assert split.chosen.memory.total < whole.chosen.memory.total
    assert command_for(split, ["r"]).endswith("--nproc_per_node 8 -m pipeline train r --launch ep=8")

    large = ["stages=[]", "train={steps: 10, gradient_checkpointing: true}", "optimizer.name=muon", QWEN3_235B]
    chosen = make_plan(load_recipe("olmoe-1b-7b", large), 512).chosen
    assert chosen.fits and {"ep", "replicas"} <= layout_sizes(chosen.launch).keys()


def test_a_layout_that_does_not_divide_is_refused_by_plan_submit_and_train_alike(project):
    recipe, message = load_recipe("recipe.yaml"), "Tensor parallelism of 4 doesn't divide .* one of 1, 2"
    with pytest.raises(UserError, match=message):
        make_plan(recipe, 4, launch="tp=4")
    with pytest.raises(UserError, match=message):
        copy_for_job(Path("tp=4"), recipe, False, Submission(Path("job")), Processes(0, 4, 4))
    with pytest.raises(UserError, match=message):
        autotune(recipe, model_config(), Parallelism("fsdp", Processes(0, 4), tensor=4), torch.device("cpu"), 1)
    with pytest.raises(UserError, match="sp_size 2 times tp_size 2, which doesn't divide the 6 processes"):
        make_plan(recipe, 6, launch="tp=2,sp=2")
    files = copy_for_job(Path("tp=2"), recipe, False, submission := Submission(Path("job")), Processes(0, 4, 4))
    assert "parallelism_config_tp_size: 2" in files[submission.launch]


def test_the_6_7b_model_needs_zero_and_the_warning_says_so():
    """On 8 GPUs ZeRO-1 holds 8 bytes a parameter, which is 53 GB, and ZeRO-2 holds 4."""
    recipe = load_recipe("gpt-6.7b")
    fits = {option.launch: option.fits for option in make_plan(recipe, 8, "a100-40gb").options}
    assert fits == {"ddp": False, "zero1": False, "zero2": True, "fsdp": True, "zero3": True, "zero3-offload": True}
    assert "--launch zero2 or --launch fsdp" in fit_warning(recipe, 8, "a100-40gb", LAUNCH / "ddp.yaml")
    assert fit_warning(recipe, 8, "a100-40gb", LAUNCH / "zero3.yaml") is None


def test_a_smaller_gpu_gets_a_smaller_micro_batch_that_fits():
    t4, h100 = (make_plan(load_recipe("gpt2-small"), 1, gpu) for gpu in ("t4", "h100"))
    assert (t4.precision, h100.precision) == ("fp16", "bf16")
    assert t4.chosen.fits and t4.chosen.memory.total < 16e9 < h100.chosen.memory.total
    assert t4.chosen.micro_batch_size * t4.chosen.passes >= 512


def test_a_users_own_launch_file_is_planned_as_its_engine():
    Path("ds.json").write_text('{"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}')
    Path("own.yaml").write_text("distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}")
    plan = make_plan(load_recipe("gpt2-xl"), 4, "h100", "own.yaml")
    assert plan.chosen.memory == plan.options[-1].memory and plan.options[-1].launch == "zero3-offload"


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_sizes_on_disk_are_those_of_a_real_run(optimizer, project):
    plan = make_plan(load_recipe("recipe.yaml", [f"optimizer.name={optimizer}"]), 1, "t4")
    summary = train_here(f"optimizer.name={optimizer}").summary
    assert (plan.parameters, plan.tokens) == (summary["parameters"], summary["tokens"])
    shard = Path("run/checkpoints/step-20/shard-00000.safetensors")
    assert plan.checkpoint_bytes == pytest.approx(shard.stat().st_size, rel=0.03)
    assert plan.store_bytes == pytest.approx(
        sum(file.stat().st_size for file in Path("cache").rglob("*.npy")), rel=0.03
    )


def test_the_command_keeps_overrides_as_text():
    override = "run_dir=it's $HOME; a b"
    for gpus, program in ((1, "pipeline"), (8, "accelerate"), (16, "pipeline")):
        words = shlex.split(command_for(make_plan(load_recipe("gpt2-small"), gpus), ["gpt2-small", override]))
        assert words[0] == program and override in words


def test_an_unknown_gpu_is_refused_with_the_known_ones():
    with pytest.raises(UserError, match="h101 is not one of b200"):
        make_plan(load_recipe("tiny"), 1, "h101")


@pytest.mark.slow
def test_measure_times_real_steps_and_the_printed_command_runs(project):
    plan = json.loads(
        run_command(pipeline_command("plan", "recipe.yaml", "--gpu", "cpu", "--measure", "--json")).stdout
    )
    assert "measured" in plan["assumptions"][0] and plan["hours"] > 0 and not Path("run").exists()
    run_command([sys.executable, "-m", *shlex.split(plan["command"])])
    measured = json.loads(Path("run/summary.json").read_text())
    assert (measured["steps"], measured["parameters"]) == (plan["steps"], plan["parameters"])


def test_a_plan_that_does_not_fit_suggests_only_what_is_left_to_try():
    roomy = load_recipe("gpt2-xl", ["train.micro_batch_size=2", "train.gradient_checkpointing=false"])
    advice = ways_to_fit(roomy, make_plan(roomy, 8, "v100-32gb", "ddp"))
    assert all(way in advice for way in ("--launch zero", "micro_batch_size", "gradient_checkpointing"))
    lean = load_recipe("gpt2-xl", ["train.gradient_checkpointing=true"])
    assert ways_to_fit(lean, make_plan(lean, 1, "t4", "ddp")).count(" or ") == 0


@pytest.mark.parametrize("gpu", ["cpu", "h100"])
def test_a_family_on_the_stock_output_layer_is_planned_with_all_its_logits(project, gpu):
    def logits(*model):
        sizes = ["model.vocab_size=100000", "data.block_size=512", "train={batch_tokens: 32768, micro_batch_size: 64}"]
        return make_plan(load_recipe("recipe.yaml", [*sizes, *model]), gpu=gpu).chosen.memory.logits

    whole = 4 * 32768 * 100_000
    assert logits() < whole < 2.9 * whole < logits("model={architecture: bert, config: {is_decoder: true}}")
