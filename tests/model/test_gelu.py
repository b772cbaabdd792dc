import pytest
import torch
from torch.nn.functional import gelu as torch_gelu
from transformers.activations import ACT2FN

from pipeline.model import gelu
from pipeline.model.forward import ForwardSettings
from tests.model.test_forward import stock_and_ours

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


def test_sixteen_bits_keep_torchs_kernel_which_rounds_only_once():
    assert torch.equal(sped_up()(VALUES.bfloat16()), torch_gelu(VALUES.bfloat16(), approximate="tanh"))


@pytest.mark.parametrize("tuned", [True, False])
def test_it_is_one_of_the_tuned_kernels(tuned):
    _, model = stock_and_ours(ForwardSettings(tuned_kernels=tuned))
    with torch.profiler.profile() as profile:
        model.hidden_states(torch.ones(1, 4, dtype=torch.long))
    assert ("aten::gelu" in {event.name for event in profile.events()}) != tuned
