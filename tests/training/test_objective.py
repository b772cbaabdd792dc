"""Named losses: routers', the z-loss, and the next-token loss where some tokens have no label."""

import random
from pathlib import Path

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from pipeline import Callback, UserError
from pipeline.model.forward import ForwardSettings, TrainingModel
from pipeline.model.weights import empty_model, fill, initial_weights
from pipeline.optimizers.muon import orthogonalize
from pipeline.runs.checkpoints.format import Checkpoint
from pipeline.training import norms
from tests.runs_for_tests import EXPERTS, batch_of, curve, metrics, model_config, train_here, write_masked_rows

pytestmark = pytest.mark.usefixtures("project")


def test_a_blocks_router_loss_is_transformers_own_for_that_block_and_layer():
    config = model_config(architecture="mixtral", config={"num_local_experts": 4})
    stock = fill(empty_model(config.to_transformers()), initial_weights(config, 0))
    tokens = torch.randint(50, (3, 16))
    by_block = [stock(row[None], output_router_logits=True).router_logits for row in tokens]
    expected = [sum(load_balancing_loss_func((layer,), 4, 2) for layer in layers) / 2 for layers in by_block]
    routing = TrainingModel(stock, config, ForwardSettings()).predict(batch_of(tokens)).routing
    torch.testing.assert_close(routing.losses(torch.ones_like(tokens, dtype=torch.bool)), torch.stack(expected))
    assert routing.loads(torch.ones_like(tokens, dtype=torch.bool)).sum(dim=2).eq(2 * 16).all()


def test_every_loss_is_the_same_whatever_the_micro_batch():
    overrides = *EXPERTS, "train.z_loss=0.01", "train.steps=5"
    keys = "loss", "router_loss", "z_loss", "expert_load", "grad_norm"
    train_here(*overrides, "run_dir=whole")
    train_here(*overrides, "train.micro_batch_size=3", "train.gradient_checkpointing=true")
    assert len(curve("run", keys)) == 25 and curve("run", keys) == pytest.approx(curve("whole", keys), abs=1e-4)


def test_the_router_loss_evens_out_the_loads_and_the_z_loss_lowers_the_normalizer():
    train_here(*EXPERTS, "model.config.router_aux_loss_coef=0", "train.z_loss=1e-9", "run_dir=without")
    train_here(*EXPERTS, "model.config.router_aux_loss_coef=1", "train.z_loss=0.1")
    without, with_them = metrics("without")[-1], metrics()[-1]
    assert 1 <= with_them["expert_load"] < without["expert_load"] <= 2
    assert with_them["router_loss"] < without["router_loss"] and with_them["z_loss"] < without["z_loss"] - 1


class Gradients(Callback):
    def on_before_step(self, run):
        self.weights = {name: parameter.detach().clone() for name, parameter in run.model.named_parameters()}
        self.gradients = {name: parameter.grad for name, parameter in run.model.named_parameters()}


def test_muon_orthogonalizes_each_matrix_of_each_expert():
    seen, name = Gradients(), "model.layers.1.mlp.experts.gate_up_proj"
    train_here(*EXPERTS, "optimizer={name: muon, warmup_steps: 1}", "train.steps=1", callbacks=[seen])
    moved = seen.weights[name] - Checkpoint(Path("run/checkpoints/step-1")).reader().weights(name)
    for gradient, update in zip(seen.gradients[name].chunk(2, dim=1), moved.chunk(2, dim=1), strict=True):
        torch.testing.assert_close(update, 0.02 * orthogonalize(gradient), rtol=0, atol=1e-5)


def test_the_loss_is_the_mean_over_the_labelled_tokens():
    class Stock(Callback):
        def on_start(self, run):
            self.batches = []

        def extra_loss(self, run, batch, hidden_states):
            self.batches.append(batch)

        def on_before_step(self, run):
            inputs, labels, positions = (torch.cat([batch[field] for batch in self.batches]) for field in range(3))
            loss = run.model(inputs, position_ids=positions, use_cache=False, labels=labels, shift_labels=labels).loss
            expected = torch.autograd.grad(loss, list(run.model.parameters()))
            torch.testing.assert_close([p.grad for p in run.model.parameters()], list(expected), rtol=1e-4, atol=1e-6)
            run.log(stock_loss=loss, stock_tokens=(labels >= 0).sum())
            self.batches = []

    train_here(*write_masked_rows(), "train.micro_batch_size=3", "train.steps=4", callbacks=[Stock()])
    for line in metrics():
        assert (line["loss"], line["labelled_tokens"]) == (pytest.approx(line["stock_loss"]), line["stock_tokens"])


def test_each_sources_loss_is_logged_and_they_average_to_the_loss():
    Path("noise.txt").write_text("".join(random.Random(0).choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", k=9000)))
    train_here("data.sources=[{files: corpus.txt, weight: 3}, {files: noise.txt, weight: 1}]")
    for line in metrics():
        assert line["loss"] == pytest.approx(0.75 * line["source_loss"]["corpus"] + 0.25 * line["source_loss"]["noise"])
    assert line["source_loss"]["corpus"] < line["source_loss"]["noise"] - 0.5


def test_each_layers_norms_are_those_of_its_weights_gradients_and_update(monkeypatch):
    monkeypatch.setattr(norms, "EVERY_STEPS", 3)
    train_here("train.steps=3", callbacks=[seen := Gradients()])
    after = Checkpoint(Path("run/checkpoints/step-3")).reader().weights
    names = [name for name in seen.weights if ".h.1." in name]
    tensors = {"weight": after, "gradient": seen.gradients.get, "update": lambda name: after(name) - seen.weights[name]}
    assert ["norms" in line for line in metrics()] == [False, False, True]
    for kind, found in metrics()[-1]["norms"].items():
        assert list(found) == ["embedding", "layer 0", "layer 1", "output"]
        expected = torch.cat([tensors[kind](name).flatten() for name in names]).norm().item()
        assert found["layer 1"] == pytest.approx(expected, rel=1e-5)


def test_a_change_to_a_gradient_is_refused_and_not_lost():
    class Zero(Callback):
        def on_before_step(self, run):
            run.model.lm_head.weight.grad.zero_()

    with pytest.raises(UserError, match="Zero changed a gradient"):
        train_here(callbacks=[Zero()])
