"""`train.verify`, with faults planted in the paths that it falls back from."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from pipeline import RunFailed
from pipeline.model import attention, comparison, forward, gelu, loss
from pipeline.model.comparison import compare_with_stock
from pipeline.model.forward import ForwardSettings
from pipeline.model.weights import empty_model, fill, initial_weights
from pipeline.training import autotune, verification
from tests.runs_for_tests import assert_same_curve, batch_of, curve, events, metrics, model_config, status, train_here

pytestmark = pytest.mark.usefixtures("project")
CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", forward.DTYPES.values(), ids=str)
@pytest.mark.parametrize("changes", [{"attn_pdrop": 0.5}, {"architecture": "qwen3", "n_kv_head": 1}], ids=str)
def test_a_sound_path_agrees_with_room_to_spare_and_a_leaking_mask_does_not(dtype, changes, monkeypatch):
    config = model_config(48, 300, n_embd=64, initializer_range=0.02, **changes)
    arguments = config, ForwardSettings(dtype, mask_documents=True), 2, 48, CPU
    sound = compare_with_stock(*arguments)
    assert sound.agrees and 0 < sound.gradient_error < sound.tolerance / 3
    documents = attention.Documents
    monkeypatch.setattr(attention, "Documents", lambda p, varlen: documents(torch.arange(48).expand_as(p), varlen))
    assert not compare_with_stock(*arguments).agrees


def test_verifying_changes_no_loss_and_is_off_on_a_cpu_by_default(reference):
    assert train_here("train.verify=true").summary["verify"]["fell_back"] is False
    assert curve() == curve(reference) and events("start", reference)[0]["verify"] is None


def fail_to_compile(monkeypatch):
    def broken(*arguments, **options):
        raise RuntimeError("CppCompileError: no compiler\nand a long log")

    monkeypatch.setattr(torch.nn.Module, "compile", broken)
    monkeypatch.setattr(loss, "compile_once", broken)


def spoil_a_tuned_kernel(monkeypatch):
    monkeypatch.setattr(gelu, "_gate", torch.sigmoid)


def spoil_the_fused_losss_gradient(monkeypatch):
    sound = loss._softmax_in_place
    monkeypatch.setattr(loss, "_softmax_in_place", lambda *a: (lambda value, slope: (value, 1.02 * slope))(*sound(*a)))


@pytest.mark.parametrize(
    ("plant", "compiled", "path", "problem"),
    [
        (fail_to_compile, True, "not compiled, tuned kernels", "RuntimeError: CppCompileError: no compiler"),
        (spoil_a_tuned_kernel, False, "not compiled, standard kernels", "the loss differs"),
        (spoil_the_fused_losss_gradient, False, "not compiled, unfused kernels", "gradients by up to 2.0e-02"),
    ],
)
def test_a_path_that_fails_or_disagrees_gives_way_to_one_with_the_right_losses(
    plant, compiled, path, problem, reference, monkeypatch, capsys
):
    plant(monkeypatch)
    verify = train_here("train.verify=true", f"train.compile={compiled}").summary["verify"]
    assert (verify["fell_back"], verify["path"], events("start")[0]["compile"]) == (True, path, False)
    assert problem in verify["rejected"][0]["problem"] and "falling back" in capsys.readouterr().err
    assert_same_curve("run", reference)


def test_a_kernel_that_seems_out_of_memory_at_every_size_gives_way_too(monkeypatch):
    monkeypatch.setattr(
        verification, "largest_micro_batch", lambda recipe, spec: 0 if spec.forward.tuned_kernels else 8
    )
    train_here("train.verify=true", "train.stop_at_step=2")
    monkeypatch.setattr(verification, "largest_micro_batch", lambda recipe, spec: 8)
    assert train_here("train.verify=true").summary["verify"]["path"] == "not compiled, standard kernels"


def test_a_long_context_is_compared_on_its_start(monkeypatch):
    seen = []
    monkeypatch.setattr(comparison, "_LABELLED_TOKENS", 20)
    monkeypatch.setattr(comparison, "cross_entropy", lambda *a: seen.append(len(a[0])) or cross_entropy(*a))
    assert compare_with_stock(model_config(48, 300), ForwardSettings(mask_documents=True), 2, 48, CPU).agrees
    assert seen == [20]


def test_a_window_is_compared_even_if_it_is_longer_than_what_is_labelled(monkeypatch):
    monkeypatch.setattr(comparison, "_LABELLED_TOKENS", 20)
    config = model_config(48, 300, architecture="mistral", config={"sliding_window": 30})
    assert compare_with_stock(config, ForwardSettings(), 2, 48, CPU).agrees
    monkeypatch.setattr(attention.Rows, "mask", lambda rows, window: None)  # after the probe, which would notice too
    assert not compare_with_stock(config, ForwardSettings(), 2, 48, CPU).agrees


def test_every_kind_of_layer_is_compared():
    gemma = model_config(architecture="gemma3_text", n_layer=14).shallow
    assert gemma.meta_model.config.layer_types == ["sliding_attention"] * 5 + ["full_attention"]
    assert model_config(architecture="smollm3", n_layer=9).shallow.meta_model.config.no_rope_layers == [1, 1, 1, 0]
    assert model_config(n_layer=9).shallow.shape.n_layer == 2


def test_a_broken_cudnn_costs_only_cudnn():
    fastest = ForwardSettings(compiled=True, compiled_loss=True, cudnn_attention=True)
    ways = comparison.fallbacks(fastest)
    assert ways[:2] == [fastest, replace(fastest, cudnn_attention=False)]
    assert replace(fastest, compiled=False) in ways and ways[-1] == ForwardSettings(tuned_kernels=False, fused=False)


@pytest.mark.parametrize(
    ("kernel", "capability", "dropout", "used"),
    [
        ("auto", 9, 0, True),
        ("auto", 8, 0, False),
        ("auto", 9, 0.1, False),
        ("flash", 9, 0, False),
        ("cudnn", 8, 0, True),
    ],
)
def test_cudnns_attention_is_chosen_by_the_gpu_and_the_dropout_or_by_a_key(
    kernel, capability, dropout, used, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    assert autotune._uses_cudnn(kernel, model_config(attn_pdrop=dropout), torch.device("cuda")) == used


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "high"), (torch.bfloat16, "highest")])
def test_tf32_is_only_for_fp32_and_never_for_rotary_angles(dtype, precision):
    config, settings, seen = model_config(architecture="llama"), ForwardSettings(dtype), {}
    model = forward.TrainingModel(
        fill(empty_model(config.to_transformers()), initial_weights(config, 0)), config, settings
    )
    for name in ("rotary_emb", "norm"):
        module = model.model.model.get_submodule(name)
        module.register_forward_pre_hook(
            lambda *_, name=name: seen.update({name: torch.get_float32_matmul_precision()})
        )
    with forward.kernels(torch.device("cuda"), settings):
        model.predict(batch_of(torch.ones(1, 4, dtype=torch.long)))
    assert seen == {"rotary_emb": "highest", "norm": precision}


def test_a_run_stops_if_no_path_agrees(monkeypatch):
    sound = forward.TrainingModel.predict
    rolled = lambda model, batch, *scale: sound(model, batch._replace(input_ids=batch.input_ids.roll(1, 1)), *scale)  # noqa: E731
    monkeypatch.setattr(forward.TrainingModel, "predict", rolled)
    with pytest.raises(RunFailed, match="No way to compute this model here agrees with stock transformers"):
        train_here("train.verify=true")
    assert status()["state"] == "failed" and not metrics()
