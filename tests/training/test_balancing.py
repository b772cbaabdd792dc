"""Keeping experts balanced, by biases or by a loss."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from pipeline import Callback, UserError
from pipeline.model import probe, routing
from pipeline.model.balancing import Balancing
from pipeline.model.comparison import compare_with_stock
from pipeline.model.forward import ForwardSettings, TrainingModel
from pipeline.model.unused_keys import unused_keys
from pipeline.model.weights import empty_model, fill, initial_weights
from tests.runs_for_tests import (
    BIASED,
    EXPERTS,
    batch_of,
    curve,
    metrics,
    model_config,
    poisoned,
    train_here,
    write_masked_rows,
)

pytestmark = pytest.mark.usefixtures("project")
CPU = torch.device("cpu")
ROUTED = {"n_routed_experts": 16, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
GROUPS = {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"}
GEMMA = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA |= {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 8}
BIAS = "model.layers.1.mlp.expert_bias"


def biases(run="run"):
    return load_file(f"{run}/model/model.safetensors")[BIAS]


@pytest.mark.parametrize(("family", "config"), [("glm4_moe", ROUTED), ("mixtral", {"num_local_experts": 8})])
def test_by_default_each_kind_ends_balanced_where_it_would_not_by_itself(family, config):
    Path("corpus.txt").write_text((Path(__file__).parents[2] / "LICENSE").read_text())
    shape = f"model={{architecture: {family}, n_layer: 1, n_inner: 16, config: {json.dumps(config)}}}"
    common = (
        shape,
        "train={steps: 150, batch_tokens: 1024}",
        "data.block_size=64",
        "eval={every_steps: null, samples: 0}",
    )
    train_here(*common)
    train_here(*common, "run_dir=off", "model.config={router_aux_loss_coef: 0, router_bias_update_rate: 0}")
    balanced, unbalanced = (sum(line["expert_load"] for line in metrics(run)[-5:]) / 5 for run in ("run", "off"))
    assert balanced < 1.5 and unbalanced > 2


def test_a_bias_moves_by_the_whole_steps_loads_and_not_in_a_step_that_is_skipped(monkeypatch):
    class Watch(Callback):
        def on_start(self, run):
            self.loads, self.biases = torch.zeros(4), []
            run.model.model.layers[1].mlp.router.register_forward_hook(self.count)

        def count(self, router, inputs, outputs):
            self.loads += outputs[2].flatten().bincount(minlength=4) * (router.training and not self.biases)

        def on_step_end(self, run):
            self.biases.append(run.model.get_buffer(BIAS).clone())

    monkeypatch.setattr(*poisoned({5}))
    train_here(*BIASED, "train={steps: 3, micro_batch_size: 2, verify: false}", callbacks=[seen := Watch()])
    assert seen.loads.sum() == 2 * 128
    shortfalls = 1 - seen.loads / 64
    strides = torch.tensor([each.sign() * min(10, max(1, 10 * abs(each))) for each in shortfalls])
    torch.testing.assert_close(seen.biases[0], 0.001 * (strides - strides.mean()))
    assert metrics()[1]["skipped"] and torch.equal(seen.biases[1], seen.biases[0])
    assert not torch.equal(seen.biases[2], seen.biases[1])


def test_biases_are_resumed_exported_and_carried_on_and_a_stage_can_hold_them():
    train_here(*BIASED, "run_dir=unbroken", "train.steps=6")
    train_here(*BIASED, "train={steps: 6, stop_at_step: 3}")
    train_here(*BIASED, "train.steps=6")
    assert curve() == curve("unbroken") and torch.equal(biases(), biases("unbroken")) and biases().any()
    assert torch.equal(AutoModelForCausalLM.from_pretrained("run/model").get_parameter(BIAS), biases())

    held = "model.init_from=run", "model.config={router_bias_update_rate: 0}"
    train_here(*held, "run_dir=held", "train.steps=2")
    train_here("model.init_from=run", "run_dir=moved", "train.steps=2")
    assert torch.equal(biases("held"), biases()) and 0 < (biases("moved") - biases()).abs().max() < 0.05

    stages = "stages=[{name: a, steps: 3}, {name: b, steps: 2, config: {router_bias_update_rate: 0}}]"
    train_here(*BIASED, "run_dir=staged", "train.steps=null", stages)
    train_here(*BIASED, "run_dir=short", "train.steps=3")
    assert torch.equal(biases("staged"), biases("short"))


def test_padding_counts_in_neither_the_router_loss_nor_the_loads():
    write_masked_rows()
    Path("masked.jsonl").write_text("\n".join([Path("masked.jsonl").read_text().splitlines()[8]] * 8))
    rows = "data.sources={files: masked.jsonl, format: tokens}", "data.validation=0"
    for size in (14, 24):  # a row has 14 tokens
        sizes = f"data.block_size={size}", f"train={{steps: 1, batch_tokens: {2 * size}}}"
        train_here(*EXPERTS, *rows, *sizes, f"run_dir={size}", "model.initializer_range=0.3")
    keys = "router_loss", "expert_load", "grad_norm"
    assert curve("24", keys) == pytest.approx(curve("14", keys), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "config", "index"), [("llama4_text", {"intermediate_size_mlp": 16}, 1), ("gemma4_text", GEMMA, 0)]
)
def test_verification_compares_the_router_loss_and_finds_scores_taken_for_logits(family, config, index, monkeypatch):
    config = model_config(architecture=family, n_inner=16, config=config)
    assert probe.probe(config).router_scores == routing.RouterScores(index, are_probabilities=not index)
    assert compare_with_stock(config, ForwardSettings(), 2, 16, CPU).agrees
    monkeypatch.setattr(routing.RouterScores, "logits", lambda scores, candidates: candidates[0])
    comparison = compare_with_stock(config, ForwardSettings(), 2, 16, CPU)
    assert comparison.loss_error > comparison.tolerance and "router" in comparison.worst_parameter


@pytest.mark.parametrize(("family", "config"), [("glm4_moe", ROUTED), ("deepseek_v2", ROUTED | LATENT | GROUPS)])
def test_routers_with_groups_are_verified_in_bf16(family, config):
    config = model_config(128, architecture=family, config=config, n_inner=16, initializer_range=0.02)
    comparison = compare_with_stock(config, ForwardSettings(torch.bfloat16), 2, 128, CPU)
    assert comparison.agrees, str(comparison)


@pytest.mark.parametrize(
    ("family", "config", "expected"),
    [
        ("mixtral", {}, Balancing(0.03)),
        ("mixtral", {"router_aux_loss_coef": 0.001}, Balancing(0.001)),
        ("jetmoe", {"aux_loss_coef": 0.2}, Balancing(0.2)),
        ("deepseek_v2", ROUTED | LATENT, Balancing(0.03)),
        ("glm4_moe", ROUTED, Balancing(bias_rate=0.001)),
        ("glm4_moe", ROUTED | {"router_aux_loss_coef": 0.1}, Balancing(0.1, 0.001)),
        ("ernie4_5_moe", {"moe_num_experts": 8}, Balancing(0.001, 0.001)),
        ("gpt2", {}, Balancing()),
    ],
)
def test_each_family_gets_its_own_method(family, config, expected):
    assert model_config(architecture=family, config=config).balancing == expected


def test_a_rate_that_moves_nothing_is_named_and_a_negative_one_is_refused(capsys):
    train_here(*EXPERTS, "model.config.router_bias_update_rate=0.01", "train.steps=1")
    assert "its routers have no bias to update" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(UserError, match="router_bias_update_rate is -1, and should be at least 0"):
        train_here(*BIASED, "model.config.router_bias_update_rate=-1", "run_dir=other")


def test_a_new_model_that_routes_by_token_id_uses_all_its_experts():
    config = "{n_routed_experts: 4, num_experts_per_tok: 2, q_lora_rank: 8, o_lora_rank: 8, o_groups: 2}"
    train_here(f"model={{architecture: deepseek_v4, n_inner: 16, config: {config}}}", "train.steps=1")
    tables = [table for name, table in load_file("run/model/model.safetensors").items() if "tid2eid" in name]
    assert tables and all(table.flatten().bincount().min() >= 2 * 257 // 4 for table in tables)

    stock = AutoModelForCausalLM.from_pretrained("run/model")  # as an earlier release would have trained it
    for name, table in stock.named_buffers():
        table *= "tid2eid" not in name
    stock.save_pretrained("run/model")
    train_here("model.init_from=run/model", "run_dir=continued", "train.steps=1")
    assert not any(
        table.any() for name, table in load_file("continued/model/model.safetensors").items() if "tid2" in name
    )


def test_new_runs_in_a_sweep_that_an_earlier_release_began_balance_as_its_others_do():
    shutil.copytree(Path(__file__).parents[1] / "formats/3-afmoe/run", "old/runs/seed=0")
    for sweep in ("old", "new"):
        train_here(*BIASED, f"run_dir={sweep}/runs/seed=1", "train.steps=1")
    assert not biases("old/runs/seed=1").any() and biases("new/runs/seed=1").any()


@pytest.mark.parametrize(
    ("family", "config", "expected"),
    [
        ("glm4_moe", ROUTED | {"router_aux_loss_coef": 0}, []),
        ("jetmoe", {"aux_loss_coef": 0.5}, []),
        ("jetmoe", {"router_aux_loss_coef": 0.5}, ["this family's router loss has its weight in aux_loss_coef"]),
        ("llama", {"router_aux_loss_coef": 0}, ["the model has no experts"]),
    ],
)
def test_a_key_of_balancing_takes_effect_or_says_why_not(family, config, expected):
    fixed = {key: value for key, value in config.items() if key in ROUTED}
    keys = {key: value for key, value in config.items() if key not in ROUTED}
    unused = unused_keys(keys, lambda own: model_config(architecture=family, config=fixed | own), has_weights=False)
    assert list(unused.values()) == expected


def test_recomputing_a_layer_leaves_no_activations_on_its_router():
    config = model_config(architecture="mixtral")
    stock = fill(empty_model(config.to_transformers()), initial_weights(config, 0))
    model = TrainingModel(stock, config, ForwardSettings(gradient_checkpointing=True)).train()
    model.predict(batch_of(torch.arange(16)[None])).loss.backward()
    assert [router.routed for router in model.routers.modules] == [None, None]
