"""fp8, through torchao's emulation."""

import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from pipeline import UserError, load_recipe
from pipeline.cluster.plan import make_plan
from pipeline.model import fp8, linear
from pipeline.model.weights import empty_model, fill, initial_weights
from tests.runs_for_tests import LLAMA, curve, metrics, model_config, train_here

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def torchao():
    """`conftest` hides it. transformers has by now concluded that it isn't there."""
    if sys.modules.get("torchao", True) is None:
        del sys.modules["torchao"]


@pytest.mark.parametrize("model", [[], LLAMA], ids=["gpt2", "llama"])
def test_a_run_in_fp8_is_verified_ends_near_bf16s_and_exports_a_stock_model(model, torchao):
    train_here("run_dir=bf16", "train.precision=bf16", *model)
    verified = train_here("train.precision=fp8", "train.verify=true", *model).summary["verify"]
    assert not verified["fell_back"] and 0.03 < verified["gradient_error"] < 0.25  # beyond bf16's rounding
    assert curve() != curve("bf16")
    for key in ("loss", "val_loss"):
        assert metrics()[-1][key] == pytest.approx(metrics("bf16")[-1][key], rel=0.01)
    assert AutoModelForCausalLM.from_pretrained("run/model").dtype == torch.float32


def test_without_torchao_a_run_says_what_to_install_before_it_prepares_data(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(UserError, match=r"clm-pipeline\[fp8\]"):
        train_here("train.precision=fp8")
    assert not list(Path().rglob("*.npy"))


def test_a_converted_conv1d_computes_what_torchaos_own_linear_layer_does(torchao):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = model_config()
    model = fill(empty_model(config.to_transformers()), initial_weights(config, 0)).train()
    linear.replace_layers(model)
    fp8.convert(model, emulate=True)
    ours, theirs = model.transformer.h[0].mlp.c_fc, torch.nn.Linear(32, 128)
    theirs.load_state_dict({"weight": ours.weight.T, "bias": ours.bias.data.normal_()})
    theirs = convert_to_float8_training(theirs, config=Float8LinearConfig(emulate=True))
    inputs, gradient = torch.randn(2, 16, 32), torch.randn(2, 16, 128)
    for layer in (ours, theirs):
        layer(inputs).backward(gradient)
    torch.testing.assert_close((ours(inputs), ours.weight.grad.T), (theirs(inputs), theirs.weight.grad))
    torch.testing.assert_close(ours.eval()(inputs), inputs @ ours.weight + ours.bias)


@pytest.mark.parametrize(
    ("gpu", "launch", "override", "message"),
    [
        ("a100", "ddp", "seed=0", "a100 has no fp8"),
        ("h100", "zero3", "seed=0", "Use fsdp.yaml"),
        ("h100", "ddp", "model.n_embd=18", "multiple of 16"),
        ("h100", "sp=2", "seed=0", "multiple of 16"),
    ],
)
def test_fp8_is_refused_where_it_would_do_nothing_or_harm(gpu, launch, override, message):
    with pytest.raises(UserError, match=message):
        make_plan(load_recipe("recipe.yaml", ["train.precision=fp8", override]), 2, gpu, launch)
