import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pipeline import RunFailed
from pipeline.model.roles import Role
from pipeline.model.weights import empty_model, fill, initial_weights
from pipeline.optimizers.muon import Muon, orthogonalize, orthogonalize_layers
from pipeline.optimizers.optimizer import Optimizer
from pipeline.recipe import OptimizerSettings
from pipeline.recipe.schedule import Schedule
from pipeline.runs.checkpoints.format import Checkpoint
from pipeline.runs.checkpoints.state import DataState, RunState
from pipeline.training import stability
from tests.runs_for_tests import curve, metrics, model_config, poisoned, status, train_here


def learning_rates(schedule, *steps):
    return [schedule.learning_rates(step)["lr"] for step in steps]


def test_cosine_warms_up_and_ends_at_its_floor():
    schedule = Schedule(OptimizerSettings(lr=1, warmup_steps=10), 110)
    assert learning_rates(schedule, 1, 10, 60, 110) == pytest.approx([0.1, 1, 0.55, 0.1])


def test_linear_is_trainers_schedule_to_the_step():
    from transformers import get_linear_schedule_with_warmup

    theirs = get_linear_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)], lr=1), 5, 50).lr_lambdas[0]
    schedule = Schedule(OptimizerSettings(lr=1, schedule="linear", warmup_fraction=0.085), 50)
    assert learning_rates(schedule, *range(1, 51)) == pytest.approx(
        [theirs(steps_before) for steps_before in range(50)]
    )


def test_wsd_holds_the_peak_and_then_decays_linearly():
    schedule = Schedule(OptimizerSettings(lr=1, schedule="wsd", warmup_steps=10, decay_fraction=0.2), 100)
    assert learning_rates(schedule, 5, 11, 80, 90, 100) == pytest.approx([0.5, 1, 1, 0.5, 0])


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3"])
def test_every_matrix_and_embedding_decays_and_muon_takes_the_blocks_matrices(architecture):
    config = model_config(architecture=architecture, tie_word_embeddings=False)
    model = fill(empty_model(config.to_transformers()), initial_weights(config, 0))
    matrices = {name for name, parameter in model.named_parameters() if parameter.ndim == 2}
    adamw = Optimizer(model, config, OptimizerSettings(), None)
    assert [group["weight_decay"] for group in adamw.groups] == [0.1, 0] and set(adamw.names[0]) == matrices
    *for_muon, _, _ = Optimizer(model, config, OptimizerSettings(name="muon"), None).names
    assert {name for names in for_muon for name in names} == {
        name for name in matrices if ".0." in name or ".1." in name
    }


def newton_schulz(matrix):
    """What five rounds do to each singular value."""
    u, values, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (u * values @ vh).float()


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (64, 16), (128, 512)])
@pytest.mark.parametrize("rank", [3, 1000])
def test_orthogonalize_moves_singular_values_and_keeps_singular_vectors(shape, rank):
    torch.manual_seed(0)
    matrices = torch.randn(2, shape[0], rank) @ torch.randn(2, rank, shape[1])
    expected = torch.stack([newton_schulz(matrix) for matrix in matrices])
    torch.testing.assert_close(orthogonalize(matrices), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("transposed", [True, False])
def test_muon_equals_a_plain_one_with_q_k_and_v_apart(transposed):
    torch.manual_seed(0)
    shapes = {"qkv": (8, 24), "up": (8, 32), "down": (32, 8)}  # [inputs, outputs]
    expected = {(layer, kind): torch.randn(shape) for layer in (0, 1) for kind, shape in shapes.items()}
    stored = (lambda matrix: matrix.clone()) if transposed else (lambda matrix: matrix.T.contiguous())
    ours, momentum = {key: stored(matrix) for key, matrix in expected.items()}, dict.fromkeys(expected, 0.0)
    roles = {matrix: Role("matrix", 3 if kind == "qkv" else 1, transposed) for (_, kind), matrix in ours.items()}
    settings = OptimizerSettings(muon_lr=0.05, muon_momentum=0.9, muon_weight_decay=0.2)
    muon = Muon(roles, settings, 2, lambda stack, role, shape: orthogonalize_layers(stack, role))
    for divisor in (1.0, 4.0, 2.0):
        for key, matrix in expected.items():
            gradient = torch.randn_like(matrix)
            ours[key].grad, momentum[key] = stored(gradient), 0.9 * momentum[key] + gradient / divisor
            parts = (gradient / divisor + 0.9 * momentum[key]).chunk(3 if "qkv" in key else 1, dim=1)
            update = torch.cat([newton_schulz(part) for part in parts], dim=1) * (2 if "up" in key else 1)
            expected[key] = matrix * (1 - 0.05 * 0.2) - 0.05 * update
        muon.grad_scale, muon.found_inf = torch.tensor(divisor), torch.tensor(0.0)
        muon.step()
    torch.testing.assert_close(ours, {key: stored(matrix) for key, matrix in expected.items()})


def test_the_loss_scale_halves_on_overflow_and_doubles_when_steady():
    state = RunState.initial(DataState(order_format=1, digests=[], blocks_used=[], position=0)).replace(
        loss_scale=2**16
    )

    def take(steps, grad_norm):
        nonlocal state
        for step in range(steps):
            state = stability.advance(
                state, {"step": step, "tokens": 0, "seconds": 0, "loss": 1, "grad_norm": grad_norm}
            )
            stability.refuse_to_go_on_if_diverged(state, max_skipped_steps=2)
        return state.loss_scale

    assert (take(5, math.inf), take(1999, 1.0), take(1, 1.0), take(13, math.nan)) == (2**11, 2**11, 2**12, 1)
    with pytest.raises(RunFailed):
        take(1, math.inf)


def all_tensors(path):
    checkpoint = Checkpoint(Path(path))
    return {
        name: checkpoint.reader().tensor(*name.split("/"))
        for each in checkpoint.manifest.layouts
        for name in each.tensors
    }


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_non_finite_gradient_skips_the_step_and_changes_nothing(optimizer, project, monkeypatch):
    monkeypatch.setattr(*poisoned({5}))
    train_here(f"optimizer.name={optimizer}", "optimizer.muon_weight_decay=0.1", "checkpoint.keep_every_steps=1")
    assert [(line["step"], line["grad_norm"]) for line in metrics() if line.get("skipped")] == [(5, None)]
    steps = [all_tensors(f"run/checkpoints/step-{step}") for step in (4, 5)]
    torch.testing.assert_close(*steps, atol=0, rtol=0)
    assert Checkpoint(Path("run/checkpoints/step-20")).manifest.state.updates == 19
    assert math.isfinite(metrics()[-1]["val_loss"])


def test_several_non_finite_gradients_in_a_row_stop_the_run(project, monkeypatch):
    monkeypatch.setattr(*poisoned({2, 3, 6, 7, 8}))
    with pytest.raises(RunFailed, match="not finite for 3 steps in a row, up to step 8"):
        train_here("train.max_skipped_steps=3")
    assert (status()["state"], status()["step"]) == ("failed", 8) and "not finite" in status()["reason"]


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2**-7), ("fp16", 2**-10)])
def test_16_bit_training_follows_fp32(precision, tolerance, project, reference):
    train_here(f"train.precision={precision}")
    assert curve(keys=["loss"]) == pytest.approx(curve(reference, ["loss"]), rel=tolerance)
    assert curve(keys=["loss"]) != curve(reference, ["loss"])
    assert metrics()[-1].get("loss_scale") == (2**16 if precision == "fp16" else None)


def test_only_the_parameters_that_the_recipe_names_decay(project):
    """With no gradient step to speak of, one step of decay halves a parameter."""
    halving = "optimizer={lr: 1e-9, weight_decay: 5e8, warmup_steps: 1}", "train.steps=1"
    train_here(*halving, "optimizer.decay=[norms, matrices]")
    train_here(*halving, "optimizer.decay=[]", "run_dir=none")
    decayed, kept = (load_file(f"{run}/model/model.safetensors") for run in ("run", "none"))
    for name, share in {"wte": 1, "wpe": 1, "ln_f": 0.5, "h.0.mlp.c_fc": 0.5}.items():
        torch.testing.assert_close(decayed[f"transformer.{name}.weight"], share * kept[f"transformer.{name}.weight"])
