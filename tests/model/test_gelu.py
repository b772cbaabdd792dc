import pytest
import torch
from torch.nn.functional import gelu as torch_gelu
from transformers.activations import ACT2FN

from pipeline import Callback
from pipeline.model import gelu
from pipeline.model.forward import ForwardSettings
from tests.model.test_forward import stock_and_ours
from tests.runs_for_tests import batch_of, train_here

VALUES = torch.cat([torch.linspace(-12, 12, 4801), torch.tensor([-1e9, -1e4, -1e-20, 0, 1e-20, 1e4, 1e9])])


def sped_up(name="gelu_pytorch_tanh"):
    layer = torch.nn.Sequential(ACT2FN[name])
    gelu.speed_up(layer)
    return layer


@pytest.mark.parametrize("name", ["gelu_pytorch_tanh", "gelu", "relu"])
def test_values_and_derivatives_are_those_of_the_recipes_activation_in_fp64(name):
    ours, exact = VALUES.clone().requires_grad_(), VALUES.double().requires_grad_()
    values, expected = sped_up(name)(ours), ACT2FN[name](exact)
    (values * 3).sum().backward()
    (expected * 3).sum().backward()
    torch.testing.assert_close(values, expected.float())
    torch.testing.assert_close(ours.grad, exact.grad.float())


def test_validation_computes_what_training_does_and_leaves_its_input_alone():
    inputs = VALUES.clone()
    assert torch.equal(sped_up()(inputs), sped_up()(VALUES.clone().requires_grad_()))
    assert torch.equal(inputs, VALUES)


def test_a_second_derivative_is_refused_rather_than_wrong():
    inputs = VALUES.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad((sped_up()(inputs) + inputs**3).sum(), inputs, create_graph=True)


def test_a_callback_gets_second_derivatives_from_the_runs_model(project):
    found = []

    class Curvature(Callback):
        uses_model = True

        def on_end(self, run):
            x = torch.zeros(1, requires_grad=True)
            (slope,) = torch.autograd.grad(run.model.transformer.h[0].mlp.act(x), x, create_graph=True)
            found.append(torch.autograd.grad(slope, x)[0].item())

    train_here("train.steps=1", callbacks=[Curvature()])
    assert found == [pytest.approx((2 / torch.pi) ** 0.5)]


def test_sixteen_bits_keep_torchs_kernel_which_rounds_only_once():
    assert torch.equal(sped_up()(VALUES.bfloat16()), torch_gelu(VALUES.bfloat16(), approximate="tanh"))


@pytest.mark.parametrize("tuned", [True, False])
def test_it_is_one_of_the_tuned_kernels(tuned):
    _, model = stock_and_ours(ForwardSettings(tuned_kernels=tuned))
    with torch.profiler.profile() as profile:
        model.predict(batch_of(torch.ones(1, 4, dtype=torch.long)))
    assert ("aten::gelu" in {event.name for event in profile.events()}) != tuned
