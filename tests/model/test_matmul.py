import pytest
import torch

from pipeline.model import matmul
from pipeline.model.forward import ForwardSettings, kernels

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def asked_for_onednn(monkeypatch):
    monkeypatch.setenv("PIPELINE_MATMUL", "onednn")
    matmul.uses_onednn.cache_clear()
    yield
    matmul.uses_onednn.cache_clear()


@pytest.mark.parametrize("shape", [(1, 768, 2304), (7, 33, 65), (1024, 256, 512), (12, 64, 32, 64), (4, 256, 64, 1024)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_cpus_fp32_matmuls_are_never_rounded_to_bf16(shape, transposed):
    *batch, rows, inner, columns = shape
    left, right = torch.randn(*batch, rows, inner), torch.randn(*batch, inner, columns)
    right = right.mT.contiguous().mT if transposed else right
    with kernels(CPU, ForwardSettings()):
        product = left @ right
    exact = left.double() @ right.double()
    assert (product - exact).norm() < 2e-6 * exact.norm()  # bf16's inputs give 2e-3


def test_a_library_that_rounds_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.matmul(a.bfloat16().float(), b))
    assert matmul.fastest_exact_level(CPU) == "highest"


def test_the_process_gets_its_own_setting_back_and_a_gpu_never_gets_the_cpus():
    with matmul.fp32_precision("high"):
        with kernels(CPU, ForwardSettings(tuned_kernels=False)):
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == "high"
    assert matmul.fastest_exact_level(torch.device("cuda")) == "highest"


def test_a_program_that_sets_tf32_by_torchs_newer_keys_keeps_it():
    with matmul.fp32_precision("highest"):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        with kernels(CPU, ForwardSettings()):
            pass
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"
    assert torch.get_float32_matmul_precision() == "highest"
