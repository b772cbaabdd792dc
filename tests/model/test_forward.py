from copy import deepcopy

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM

from pipeline.data import ShiftCollator
from pipeline.model import attention, matmul
from pipeline.model.forward import ForwardSettings, TrainingModel, kernels
from pipeline.model.introspection import layers
from pipeline.model.weights import empty_model, fill, initial_weights
from tests.runs_for_tests import batch_of, model_config

CPU = torch.device("cpu")
START = 0
DOCUMENTS = [[7, 8, 9], [START, 5, 6, 7, 8, 9, 10], [START], [START, 3, 4, 3, 4]]
LLAMA = {"architecture": "llama", "n_head": 4, "n_kv_head": 2, "rope_theta": 100}
QWEN3 = {"architecture": "qwen3", "n_head": 4, "n_kv_head": 1, "head_dim": 16, "tie_word_embeddings": False}
ARCHITECTURES = pytest.mark.parametrize("changes", [{}, LLAMA, QWEN3], ids=["gpt2", "llama", "qwen3"])


def stock_and_ours(settings=None, **changes):
    """transformers' own model with eager attention, and ours, built from an empty model, with the same weights."""
    config = model_config(**changes)
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(config.to_transformers(), attn_implementation="eager")
    weights = deepcopy(stock.state_dict())
    return stock, TrainingModel(
        fill(empty_model(config.to_transformers()), weights.get), config, settings or ForwardSettings()
    )


def summed_loss(model, input_ids, labels):
    return model.predict(batch_of(input_ids, labels, START)).loss


def hidden_states(model, input_ids):
    return model.predict(batch_of(input_ids, start_id=START)).hidden_states


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("settings", "changes", "onednn"),
    [
        (ForwardSettings(), {}, False),
        (ForwardSettings(), {}, True),
        (ForwardSettings(), {"vocab_size": 5000}, True),
        (
            ForwardSettings(),
            {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 24},
            True,
        ),
        (ForwardSettings(gradient_checkpointing=True), {}, True),
        (ForwardSettings(sharded_weights=True), {}, False),
        (ForwardSettings(tuned_kernels=False, fused=False), {}, True),
        (ForwardSettings(), LLAMA, False),
        (ForwardSettings(gradient_checkpointing=True), LLAMA, True),
        (ForwardSettings(), QWEN3 | {"vocab_size": 5000}, True),
        (ForwardSettings(sharded_weights=True), QWEN3, False),
        *(
            pytest.param(ForwardSettings(compiled=True, compiled_loss=True), c, True, marks=pytest.mark.slow)
            for c in ({}, LLAMA, QWEN3)
        ),
    ],
)
def test_the_collators_batch_gives_stock_transformers_our_loss_and_gradients(settings, changes, onednn, monkeypatch):
    monkeypatch.setattr(matmul, "uses_onednn", lambda: onednn and matmul._onednn_keeps_every_bit())
    stock, ours = stock_and_ours(settings, **changes)
    batch = ShiftCollator()([{"input_ids": torch.randint(50, (length,))} for length in (17, 17, 6)])
    expected = stock(**batch).loss
    with kernels(CPU, settings):
        loss = summed_loss(ours, batch["input_ids"], batch["labels"]) / (16 + 16 + 5)
        (expected + loss).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(ours.model), gradients(stock))


@pytest.mark.slow
def test_layers_that_differ_in_attention_scale_compile_once():
    torch.compiler.reset()
    counters.clear()
    stock, ours = stock_and_ours(ForwardSettings(compiled=True), n_layer=10, scale_attn_by_inverse_layer_idx=True)
    tokens = torch.randint(50, (2, 16))
    torch.testing.assert_close(ours.model.lm_head(hidden_states(ours, tokens)), stock(tokens).logits)
    assert counters["stats"]["unique_graphs"] == 1 + 3  # the two embeddings and the final norm


@pytest.mark.parametrize(
    ("changes", "graphs"), [({}, 4), (LLAMA, 3), ({"architecture": "olmoe", "config": {"num_experts": 8}}, 3)], ids=str
)
def test_embeddings_layers_and_the_final_norm_are_each_one_graph_even_when_checkpointed(changes, graphs, monkeypatch):
    torch.compiler.reset()
    counters.clear()
    counter, compile_ = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=counter, **options))
    _, ours = stock_and_ours(settings := ForwardSettings(compiled=True, gradient_checkpointing=True), **changes)
    tokens = torch.randint(50, (2, 16))
    with kernels(CPU, settings):
        summed_loss(ours.train(), tokens, tokens).backward()
    assert counter.frame_count == graphs and not counters["graph_break"]


@ARCHITECTURES
@pytest.mark.parametrize("mask_documents", [False, True])
def test_a_later_token_never_changes_an_earlier_logit(mask_documents, changes):
    _, ours = stock_and_ours(ForwardSettings(mask_documents=mask_documents), **changes)
    tokens = torch.randint(1, 50, (1, 16))
    for place in range(16):
        changed = tokens.clone()
        changed[0, place] = tokens[0, place] % 49 + 1
        before, after = (ours.model.lm_head(hidden_states(ours, ids))[0] for ids in (tokens, changed))
        assert torch.equal(before[:place], after[:place]) and not torch.equal(before[place], after[place])


@ARCHITECTURES
def test_attention_is_told_to_be_causal_and_given_no_mask(changes, monkeypatch):
    calls, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(*tensors, **options):
        calls.append((options["attn_mask"], options["is_causal"]))
        return attend(*tensors, **options)

    _, ours = stock_and_ours(**changes)
    monkeypatch.setattr(attention, "LONGEST_UNFUSED_ON_CPU", 0)  # as on a GPU
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    hidden_states(ours, torch.ones(2, 16, dtype=torch.long))
    assert calls == [(None, True)] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@ARCHITECTURES
def test_with_sharded_weights_backward_keeps_no_copy_or_view_of_a_matrix(dtype, changes):
    (_, ours), saved = stock_and_ours(ForwardSettings(dtype, sharded_weights=True), **changes), []
    tokens = torch.ones(3, 15, dtype=torch.long)
    matrices = [parameter for parameter in layers(ours.model).parameters() if parameter.ndim == 2]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda packed: packed):
        summed_loss(ours, tokens, tokens)
    shapes = {tuple(sorted(matrix.shape)) for matrix in matrices}
    assert {id(tensor) for tensor in saved if tuple(sorted(tensor.shape)) in shapes} == set(map(id, matrices))


def packed_rows():
    rows = [DOCUMENTS, [DOCUMENTS[3], DOCUMENTS[1], [START, 1, 2, 3]]]
    return [document for row in rows for document in row], torch.tensor([sum(row, []) for row in rows])  # noqa: RUF017


@pytest.mark.parametrize("checkpointing", [False, True])
@ARCHITECTURES
def test_a_masked_document_has_the_logits_and_gradients_that_it_has_alone(checkpointing, changes):
    stock, ours = stock_and_ours(ForwardSettings(mask_documents=True, gradient_checkpointing=checkpointing), **changes)
    alone, packed = packed_rows()
    expected = torch.cat([stock(torch.tensor([document])).logits[0] for document in alone])
    logits = ours.model.lm_head(hidden_states(ours, packed)).flatten(0, 1)
    (expected.square().mean() + logits.square().mean()).backward()
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(gradients(ours.model), gradients(stock))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@ARCHITECTURES
def test_variable_length_attention_is_one_call_with_the_same_logits_and_gradients(changes, monkeypatch):
    """torch has no causal kernel for jagged tensors on a CPU, so a plain one stands in for it."""
    results, calls, documents = [], [], attention.Documents

    def attend(*tensors, **options):
        calls.append(tensors)
        if not tensors[0].is_nested:
            return scaled_dot_product_attention(*tensors, **options)
        each = zip(
            *(tensor.transpose(1, 2).values().split(tensor.offsets().diff().tolist()) for tensor in tensors),
            strict=True,
        )
        outputs = [
            scaled_dot_product_attention(*(t.transpose(0, 1) for t in qkv), **options).transpose(0, 1) for qkv in each
        ]
        return torch.nested.nested_tensor_from_jagged(torch.cat(outputs), tensors[0].offsets()).transpose(1, 2)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(attention, "LONGEST_UNFUSED_ON_CPU", 0)  # as on a GPU
    for varlen in (False, True):
        monkeypatch.setattr(attention, "Documents", lambda positions, _, varlen=varlen: documents(positions, varlen))
        _, ours = stock_and_ours(ForwardSettings(mask_documents=True), **changes)
        calls.clear()
        loss = summed_loss(ours, *[packed_rows()[1]] * 2) / 32
        loss.backward()
        results.append((loss, gradients(ours)))
    torch.testing.assert_close(*results)
    assert len(calls) == 2  # one for each layer


@ARCHITECTURES
def test_the_models_own_forward_pass_still_masks_padding_under_our_attention(changes):
    stock, ours = stock_and_ours(ForwardSettings(mask_documents=True), **changes)
    tokens, mask = torch.randint(50, (2, 8)), torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [1] * 8])
    logits = [model(tokens, attention_mask=mask).logits[mask.bool()] for model in (ours.model, stock)]
    torch.testing.assert_close(*logits)


@pytest.mark.slow
def test_masking_compiles_once_whatever_the_number_of_documents():
    torch.compiler.reset()
    plain, compiled = (stock_and_ours(ForwardSettings(compiled=on, mask_documents=True))[1] for on in (False, True))
    tokens = torch.ones(2, 16, dtype=torch.long)
    summed_loss(compiled, tokens, tokens)
    with torch.compiler.set_stance("fail_on_recompile"):
        for place in (3, 7, 12):
            tokens[0, place] = START
            torch.testing.assert_close(summed_loss(compiled, tokens, tokens), summed_loss(plain, tokens, tokens))


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, QWEN3], ids=["gpt2", "qwen3"])
def test_the_gpus_masking_kernel_gives_the_same_logits(changes, monkeypatch):
    """FlexAttention runs forward on a CPU too."""
    (_, ours), (_, packed) = stock_and_ours(ForwardSettings(mask_documents=True), **changes), packed_rows()
    with torch.no_grad():
        expected = hidden_states(ours, packed)
        monkeypatch.setattr(attention, "can_flex", lambda *conditions: True)
        torch.testing.assert_close(hidden_states(ours, packed), expected)


@pytest.mark.slow
def test_the_gpus_masking_kernel_skips_tiles_between_documents():
    tokens = torch.ones(1, 512, dtype=torch.long)
    tokens[0, 256] = START
    tiles = attention.block_mask(batch_of(tokens, start_id=START).positions).to_dense()[0, 0]
    assert tiles.tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]


@pytest.mark.parametrize("length", [257, 600, attention.LONGEST_UNFUSED_ON_CPU + 1])
@ARCHITECTURES
def test_rows_of_several_tiles_and_rows_for_the_fused_kernel_have_stocks_gradients(changes, length):
    stock, ours = stock_and_ours(block_size=length, **changes | {"n_layer": 1})
    tokens = torch.randint(50, (2, length))
    expected, loss = stock(tokens, labels=tokens, shift_labels=tokens).loss, summed_loss(ours, tokens, tokens)
    (expected + loss / tokens.numel()).backward()
    torch.testing.assert_close(loss / tokens.numel(), expected)
    torch.testing.assert_close(gradients(ours.model), gradients(stock))


def test_blocks_of_8192_tokens_work():
    (stock, ours), tokens = stock_and_ours(block_size=8192, n_layer=1), torch.randint(50, (1, 8192))
    with torch.no_grad():
        expected = stock(tokens, labels=tokens, shift_labels=tokens).loss
        torch.testing.assert_close(summed_loss(ours, tokens, tokens) / 8192, expected)


@pytest.mark.parametrize(
    ("changes", "plain", "residual", "norm"),
    [
        ({}, "mlp.c_fc", ["mlp.c_proj", "attn.c_proj"], "ln_1"),
        (QWEN3, "self_attn.q_proj", ["mlp.down_proj", "self_attn.o_proj"], "self_attn.q_norm"),
    ],
)
def test_initial_weights_are_gpt2s_and_depend_on_the_seed_and_name_alone(changes, plain, residual, norm):
    config = model_config(n_layer=8, n_embd=128, initializer_range=0.02, **changes | {"tie_word_embeddings": True})
    model = fill(empty_model(config.to_transformers()), initial_weights(config, seed=1))
    block = layers(model)[3]
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert block.get_submodule(plain).weight.std().item() == pytest.approx(0.02, rel=0.03)
    assert [block.get_submodule(name).weight.std().item() for name in residual] == pytest.approx([0.005] * 2, rel=0.03)
    assert block.get_submodule(norm).weight.eq(1).all()
    assert not any(parameter.any() for name, parameter in model.named_parameters() if name.endswith("bias"))
    name, weight = next((n, p) for n, p in model.named_parameters() if n.endswith(f"3.{plain}.weight"))
    assert torch.equal(initial_weights(config, seed=1)(name), weight)
    assert not torch.equal(initial_weights(config, seed=2)(name), weight)
