"""The settings that get more from a token, and those that make a run's loss comparable with a published one."""

import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from pipeline import UserError, load_recipe, train
from pipeline.cli.train import _finished
from pipeline.cluster.plan import make_plan
from pipeline.model.local_gpt2 import with_local_gpt2_attention
from pipeline.model.local_rotary import with_local_rotary_attention
from pipeline.model.weights import empty_model, fill, initial_weights
from pipeline.optimizers.optimizer import Optimizer
from pipeline.optimizers.width import scaled_weights
from pipeline.recipe import OptimizerSettings
from pipeline.recipe.scaling import scaled_to_run
from tests.runs_for_tests import EXPERTS, LLAMA, SPEEDRUN, curve, metrics, model_config, train_here

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize(
    ("width", "heads", "length", "settings"),
    [
        (128, 4, 64, {}),
        (768, 12, 1024, {}),
        (128, 4, 64, {"scale_attn_weights": False}),
        (128, 4, 64, {"scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_local_heads_start_by_looking_one_to_four_tokens_back(width, heads, length, settings):
    config = model_config(length, 500, n_embd=width, n_head=heads, initializer_range=0.02, **settings)
    model = fill(empty_model(config.to_transformers()), with_local_gpt2_attention(initial_weights(config, 0), config))
    model.set_attn_implementation("eager")
    tokens = torch.randint(500, (1, length), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        layers = model(tokens, output_attentions=True).attentions
    first, second = (
        torch.stack([layer[0].diagonal(-back, 1, 2)[:, -length // 2 :].mean(1) for back in range(16)], 1)
        for layer in layers
    )
    assert first.argmax(1).tolist() == [1 + head % 4 for head in range(heads)]
    assert first.amax(1).min() > 0.5 and second.max() < 2 / length


def rotary_attention(architecture, width, heads, key_value_heads, length):
    """Of each layer, on random tokens that come twice."""
    shape = {"n_embd": width, "n_head": heads, "n_kv_head": key_value_heads, "n_layer": 2, "rope_theta": 1e6}
    config = model_config(length, 500, architecture=architecture, initializer_range=0.02, **shape)
    weights = with_local_rotary_attention(scaled_weights(initial_weights(config, 0), config, 96), config)
    model = fill(empty_model(config.to_transformers()), weights)
    model.set_attn_implementation("eager")
    tokens = torch.randperm(500, generator=torch.Generator().manual_seed(0))[: length // 2].repeat(1, 2)
    with torch.no_grad():
        return [layer[0] for layer in model(tokens, output_attentions=True).attentions]


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
@pytest.mark.parametrize("shape", [(96, 3, 3, 128), (768, 6, 6, 512), (128, 4, 2, 64), (64, 4, 1, 64)], ids=str)
def test_local_rotary_heads_start_by_looking_one_to_four_tokens_back(architecture, shape):
    first, _ = rotary_attention(architecture, *shape)
    by_distance = torch.stack([first.diagonal(-back, 1, 2)[:, -shape[3] // 2 :].mean(1) for back in range(8)], 1)
    assert by_distance.argmax(1).tolist() == [1 + head % 4 for head in range(shape[1])]
    assert by_distance.amax(1).min() > 0.25


@pytest.mark.parametrize("shape", [(96, 3, 3, 128), (192, 3, 1, 128)], ids=str)
def test_a_later_head_starts_by_looking_at_what_followed_the_same_token_before(shape):
    _, second = rotary_attention("qwen3", *shape)
    assert second[0].diagonal(1 - 64)[2:].mean() > 10 / 96  # a head that looked everywhere would give 1 / 96


@pytest.mark.parametrize(
    ("overrides", "message"), [(EXPERTS, "for gpt2, llama, qwen3, not olmoe"), (["model.n_head=8"], "at least 8 wide")]
)
def test_local_weights_are_refused_where_they_cant_be_made(overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe("recipe.yaml", ["model.init=local", *overrides])


@pytest.mark.parametrize(("optimizer", "model"), [("adamw", []), ("muon", []), ("muon", LLAMA)])
def test_a_speedrun_resumes_to_the_bit_and_not_with_other_settings(optimizer, model):
    settings = [*SPEEDRUN, *model, f"optimizer.name={optimizer}", "train.steps=8"]
    train_here("run_dir=unbroken", *settings)
    train_here(*settings, "train.stop_at_step=3")
    for change in ("model.init=normal", "optimizer.position_lr_fraction=1", "optimizer.base_width=null"):
        with pytest.raises(UserError, match=f"{change.partition('=')[0]} was"):
            train_here(*settings, change)
    train_here(*settings)
    assert curve() == curve("unbroken")


def test_rates_follow_the_schedule_in_their_own_proportions():
    config = model_config()
    settings = OptimizerSettings(lr=0.01, weight_decay=0.1, base_width=8, position_lr_fraction=0.1)
    optimizer = Optimizer(
        fill(empty_model(config.to_transformers()), initial_weights(config, 0)), config, settings, None
    )
    optimizer.set_learning_rates({"lr": 1.0})
    found = {
        name.removeprefix("transformer."): (group["lr"], group["weight_decay"])
        for group, names in zip(optimizer.groups, optimizer.names, strict=True)
        for name in names
    }
    expected = {"wte.weight": (1, 0.1), "wpe.weight": (0.1, 0.1), "h.1.mlp.c_fc.weight": (0.25, 0.4)}
    expected |= {
        "h.1.ln_1.weight": (1, 0),
        "h.1.mlp.c_fc.bias": (1, 0),
        "ln_f.weight": (0.25, 0),
        "ln_f.bias": (0.25, 0),
    }
    for name, values in expected.items():
        assert found[name] == pytest.approx(values), name


def test_the_models_own_width_as_the_base_changes_nothing(reference):
    train_here("optimizer.base_width=32")
    assert curve() == curve(reference)


@pytest.mark.parametrize("settings", [[], ["optimizer.name=muon", "optimizer.muon_lr=0.005"], LLAMA[:1]])
def test_a_step_changes_the_logits_by_as_much_at_any_width(settings):
    """muP's coordinate check. Without the scaling, the change grows with the width.

    With it, the part that passes through random weights shrinks as the square root of the width, and the rest stays.
    """

    def change(width, *overrides):
        shape = [f"model.n_embd={width}", f"model.n_head={width // 16}", "model.initializer_range=0.05"]
        one_step = ["train.steps=1", "optimizer.warmup_steps=1", "data.validation=0", "eval.samples=0"]
        logits = []
        for rates in (["optimizer.lr=1e-12", "optimizer.muon_lr=1e-12"], ["optimizer.lr=1e-3"]):
            folder = f"{width}-{len(overrides)}-{len(logits)}"
            train_here(f"run_dir={folder}", *settings, *shape, *one_step, *rates, *overrides)
            model = AutoModelForCausalLM.from_pretrained(f"{folder}/model")
            logits.append(model(torch.tensor([list(b"the cat sat on a")])).logits)
        return (logits[1] - logits[0]).square().mean().sqrt().item()

    narrow = change(32)
    assert 8**-0.5 < change(256, "optimizer.base_width=32") / narrow < 1.25 and change(256) / narrow > 2


def test_the_summary_says_when_the_target_loss_was_first_reached(reference):
    line = metrics(reference)[9]
    train_here(f"eval.target_loss={line['val_loss']!r}", "train.stop_at_step=12")
    result = train_here(f"eval.target_loss={line['val_loss']!r}")
    expected = {"val_loss": line["val_loss"], "step": 10, "tokens": 1280, "seconds": metrics()[9]["seconds"]}
    assert result.summary["target"] == expected and "at step 10, in 1,280 tokens" in _finished(result)

    missed = train_here("run_dir=missed", "eval.target_loss=0.1", "train.steps=2")
    assert missed.summary["target"] == {"val_loss": 0.1, "step": None, "tokens": None, "seconds": None}
    assert "did not reach the target loss of 0.1" in _finished(missed)
    with pytest.raises(UserError, match="Hold some data out"):
        load_recipe("recipe.yaml", ["eval.target_loss=3", "data.validation=0"])


def test_a_branch_reaches_a_target_only_by_its_own_validations(reference):
    Path("other.txt").write_text(" QWERTY ".join(str(number**5) for number in range(1500)))
    branch = [
        f"train.branch_from={reference}",
        "train.steps=22",
        f"eval.target_loss={metrics(reference)[9]['val_loss']}",
    ]
    target = train_here(*branch).summary["target"]
    assert train_here(*branch, "run_dir=other", "data.sources=other.txt").summary["target"]["step"] is None
    assert (target["step"], target["tokens"], target["seconds"]) == (20, 2560, metrics(reference)[-1]["seconds"])


def test_a_target_can_be_met_before_the_first_step():
    assert "target loss of 9 at step 0, in 0 tokens" in _finished(train_here("eval.target_loss=9", "train.steps=2"))


def test_a_branch_that_forgets_its_parents_factors_on_the_rates_is_warned(capsys):
    train_here("run_dir=parent", "train.steps=2", *SPEEDRUN)
    train_here("run_dir=kept", "train.branch_from=parent", "train.steps=3", *SPEEDRUN)
    assert "change at once" not in capsys.readouterr().err
    train_here("train.branch_from=parent", "train.steps=3", "optimizer.branch_ramp_steps=1")
    said = capsys.readouterr().err
    assert "base_width was 16 and is now None" in said and "position_lr_fraction was 0.1 and is now 1.0" in said


def test_a_rate_for_positions_that_a_model_lacks_gets_a_warning(capsys):
    train_here(*LLAMA, "optimizer.position_lr_fraction=0.1", "train.steps=1")
    assert "position_lr_fraction is not used" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["speedrun", "gpt2-speedrun"])
def test_a_speedrun_validates_on_the_first_tokens_of_its_shard_as_llmc_does(name):
    """The shipped recipe, made small, on shards with llm.c's header. They begin inside a document."""
    assert load_recipe(name).eval.max_tokens == 10 * 2**20
    ids = np.random.default_rng(0).integers(0, 257, (2, 4000)).astype("<u2")
    for split, shard in zip(("train", "val"), ids, strict=True):
        Path(f"{split}.bin").write_bytes(struct.pack("<256i", 20240520, 1, len(shard), *[0] * 253) + shard.tobytes())
    small = ["data.sources.0.files=train.bin", "data.validation.0.files=val.bin", "data.tokenizer=bytes", "trackers=[]"]
    small += ["data.block_size=16", "model={n_layer: 1, n_head: 2, n_embd: 32}", "train={steps: 3, batch_tokens: 64}"]
    recipe = load_recipe(name, [*small, "eval.max_tokens=160", "optimizer.warmup_steps=1"])
    result = train(recipe)

    first = torch.from_numpy(ids[1, :161].astype(np.int64))
    logits = AutoModelForCausalLM.from_pretrained(result.run_dir / "model")(first[:-1].view(10, 16)).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), first[1:]).item()
    assert result.summary["val_loss"] == pytest.approx(expected, abs=1e-5)
    assert make_plan(recipe, 1, "t4").store_bytes == 2 * Path("train.bin").stat().st_size


def test_the_speedruns_are_planned_without_the_network_and_a_token_costs_both_alike(monkeypatch):
    monkeypatch.setattr("pipeline.listing.remote.list_files", pytest.fail)
    plan, gpt2s = (make_plan(load_recipe(name), 8, "h100") for name in ("speedrun", "gpt2-speedrun"))
    assert (plan.steps, plan.store_bytes) == (4578, round(1.25 * 2 * plan.tokens))
    assert (gpt2s.steps, gpt2s.store_bytes) == (5723, gpt2s.download_bytes)
    assert plan.flops_per_token == gpt2s.flops_per_token


def test_settings_are_scaled_from_the_run_that_they_were_tuned_on():
    tuned = OptimizerSettings(lr=0.01, muon_lr=0.02, muon_momentum=0.9, muon_weight_decay=0.1, weight_decay=0.2)
    based = tuned.model_copy(update={"base_batch_tokens": 1000, "base_tokens": 200_000})

    def scaled(batch, steps):
        found = scaled_to_run(based, batch, steps)
        return (
            found.lr / 0.01,
            found.muon_lr / 0.02,
            found.muon_momentum,
            found.muon_lr * found.muon_weight_decay * steps,
        )

    assert scaled_to_run(tuned, 4000, 50) is tuned and scaled_to_run(based, 1000, 200) == based
    assert scaled(1000, 1600) == pytest.approx((8**-0.3, 8**-0.3, 0.95, 0.4))
    assert scaled(2000, 100) == pytest.approx((2**0.5, 2**0.5, 1 - 0.1 * 2 ** (1 / 3), 0.4))
    assert scaled(1000, 3)[:3] == scaled(1000, 100)[:3] and scaled(1000, 10**9)[2] == 0.98


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_scaled_run_is_the_run_with_the_values_that_it_prints(optimizer, capsys):
    settings = [f"optimizer={{name: {optimizer}, muon_weight_decay: 0.1}}", "train.steps=6"]
    based = [*settings, "optimizer={base_batch_tokens: 512, base_tokens: 400K}"]
    scaled = scaled_to_run(load_recipe("recipe.yaml", based).optimizer, 128, 6)
    keys = ("lr", "weight_decay", "muon_lr", "muon_momentum", "muon_weight_decay")
    train_here("run_dir=written-out", *settings, *(f"optimizer.{key}={getattr(scaled, key)!r}" for key in keys))
    train_here(*based, "train.stop_at_step=3")
    train_here(*based)
    assert curve() == curve("written-out") and metrics()[2]["lr"] == scaled.lr != 5e-3
    assert f"scaled to this batch and length: lr {scaled.lr:.3g}" in capsys.readouterr().err


def test_a_stage_that_is_added_later_leaves_the_scaling_as_it_was():
    based = ["optimizer={name: muon, base_tokens: 100K, schedule: wsd, decay_fraction: 0}", "train.steps=null"]
    first, anneal = "{name: first, steps: 110}", "{name: anneal, steps: 100, lr: [1, 0]}"
    train_here(*based, f"stages=[{first}]")
    train_here(*based, f"stages=[{first}, {anneal}]", "train.stop_at_step=111")
    assert metrics()[110]["lr"] == pytest.approx(0.99 * metrics()[109]["lr"])


def test_a_shorter_branch_cools_down_from_its_parents_peak_and_the_card_gives_that_peak():
    based = ["optimizer={name: muon, base_tokens: 20K, schedule: wsd, decay_fraction: 0.02}", "eval.every_steps=null"]
    train_here(*based, "run_dir=parent", "train={steps: 4000, stop_at_step: 100}")
    branch = [*based, "train={branch_from: parent, steps: 110}"]
    train_here(*branch, "train.stop_at_step=102")
    train_here(*branch)
    peak = metrics("parent")[-1]["lr"]
    assert [line["lr"] for line in metrics()[100:]] == pytest.approx([peak] * 8 + [peak / 2, 0])
    assert peak < 5e-3 / 2 and f"peak learning rate {peak:.3g} " in Path("run/model/README.md").read_text()
