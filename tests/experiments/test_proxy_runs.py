import json
from pathlib import Path

import pytest

from pipeline import UserError, load_recipe
from pipeline.experiments.ladder import ladder, make_ladder
from pipeline.model.probe import check_model
from pipeline.planning.inputs import planned_config
from pipeline.recipe.shipped import RECIPES


@pytest.mark.parametrize(
    ("name", "budget"),
    [
        (path.stem, budget)
        for path in sorted(RECIPES.glob("*.yaml"))
        for budget in ([0.01] if load_recipe(path).stages else [0.25, 0.01])
    ],
)
def test_a_shipped_recipes_rungs_are_recipes_that_use_the_budget_and_no_more(name, budget):
    planned = make_ladder(name, [], budget, "out")
    target, flops = planned.target, 0
    for run in planned.runs:
        run.write_recipe()
        recipe = load_recipe(run.recipe_file)
        shape = planned_config(recipe)[0].shape
        flops += sum(stage.tokens * shape.flops_per_token(stage.block_size) for stage in recipe.resolved_stages())
        assert shape.n_embd < target.shape.n_embd and shape.n_layer == target.shape.n_layer
        assert (recipe.data, recipe.eval.max_tokens) == (target.recipe.data, target.recipe.eval.max_tokens)
        assert recipe.optimizer.base_width == (target.recipe.optimizer.base_width or target.shape.n_embd)
        assert (recipe.optimizer.warmup_steps or 0) < recipe.resolved_stages()[0].last_step
    assert 0.8 * budget < flops / target.flops <= budget
    assert len({run.name for run in planned.runs}) == len(planned.runs) >= 4


@pytest.mark.parametrize("budget", [0.25, 0.01])
@pytest.mark.parametrize("width", [32, 64, 96])
def test_rungs_keep_the_width_of_head_that_local_weights_need(width, budget):
    narrow_heads = [f"model.n_embd={width}", f"model.n_head={width // 8}", "train.tokens=2M"]
    for run in make_ladder("shakespeare-speedrun", narrow_heads, budget, "out").runs:
        run.write_recipe()
        assert load_recipe(run.recipe_file).model.init == "local"


@pytest.mark.parametrize(
    "model",
    [
        "{architecture: olmoe, config: {num_experts: 8, num_experts_per_tok: 2}}",
        "{architecture: qwen3_moe, config: {num_experts: 16, moe_intermediate_size: 96}}",
        "{architecture: olmoe, n_head: 4, head_dim: 64, config: {num_experts: 8, num_experts_per_tok: 2}}",
        "{architecture: qwen2, head_dim: 64}",
        "{architecture: gemma2, n_kv_head: 2, head_dim: 64}",
        "{architecture: gptj, config: {rotary_dim: 32}}",
        "{architecture: mamba, config: {state_size: 2}}",
        "{config_from: mistral.json, n_embd: null, n_head: null}",
        "{config_from: qwen2.json, n_embd: null, n_head: null}",
        "{config_from: qwen2.json, n_embd: null, n_head: null, config: {head_dim: 64}}",
    ],
)
def test_any_architectures_rungs_are_it_in_proportion(model):
    published = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 512}
    for kind, head_dim in (("mistral", 32), ("qwen2", 128)):
        Path(f"{kind}.json").write_text(json.dumps({**published, "model_type": kind, "head_dim": head_dim}))
    overrides = ["model={n_layer: 2, n_embd: 256, n_head: 8}", "optimizer.name=adamw", f"model={model}"]
    planned = make_ladder("shakespeare", overrides, 0.25, "out")
    target, listed = planned.target.shape, planned.listed()
    for run, rung in zip(planned.runs[-2:], listed.rungs[-2:], strict=True):
        run.write_recipe()
        recipe = load_recipe(run.recipe_file)
        check_model(recipe, config := planned_config(recipe)[0])
        expected = target.parameters_in_layers * (rung.n_embd / 256) ** 2
        assert config.shape.parameters_in_layers == pytest.approx(expected, rel=0.25)
        assert rung.active_parameters == config.shape.active_parameters
        assert (rung.active_parameters < rung.parameters) == ("moe" in model)


def test_a_recipes_own_base_width_is_kept():
    planned = make_ladder("gpt2-small", ["optimizer.base_width=256"], 0.25, "out")
    assert {run.recipe.optimizer.base_width for run in planned.runs} == {256}


@pytest.mark.parametrize(
    ("overrides", "budget", "message"),
    [
        ([], 0, "share of the recipe's FLOPs"),
        ([], 25, "share of the recipe's FLOPs"),
        ([], float("nan"), "share of the recipe's FLOPs"),
        ([], 1e-5, "too small for this recipe.*Try --budget"),
        (["train={steps: 3, batch_tokens: 64}"], 0.25, "best just trained"),
        (["model={n_embd: 8, n_head: 1}"], 0.25, "too narrow"),
        (["data.validation=0"], 0.25, "Hold some data out"),
        (["train.branch_from=other"], 0.25, "starts from trained weights"),
    ],
)
def test_what_has_no_ladder_is_refused_before_anything_is_written(overrides, budget, message):
    with pytest.raises(UserError, match=message):
        ladder("shakespeare", overrides, budget=budget, output="out")
    assert not Path("out").exists()


def test_rungs_give_up_heads_before_they_narrow_them():
    rungs = make_ladder("shakespeare", ["model={n_embd: 128, n_head: 4}"], 0.25, "out").rungs
    assert all(rung.shape.n_head == 1 or rung.shape.n_embd >= 32 * rung.shape.n_head for rung in rungs)
