"""Published folders that aren't a plain language model with its config. Stock transformers says what each computes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from pipeline import UserError, evaluate, load_recipe
from pipeline.model.loading import load_model
from pipeline.training.planned_model import planned_model
from tests.runs_for_tests import curve, train_here
from tests.training.published import FROZEN, LLAMA_IDS, SHAPE, edit, leave_model_out_of_recipe, publish

IDS = torch.arange(3, 19)[None]
TEXT = SHAPE | LLAMA_IDS | {"head_dim": 16}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}}
MULTIMODAL = {
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    "llava": {"text_config": TEXT | {"model_type": "llama", "num_nextn_predict_layers": 1}, "vision_config": VISION},
    "qwen3_vl": {"text_config": TEXT | MROPE, "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]}},
}


@pytest.fixture(autouse=True)
def recipe_without_a_model(project):
    leave_model_out_of_recipe()


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


def test_a_continued_model_keeps_all_of_its_config_but_what_the_recipe_sets():
    train_here(f"model.init_from={publish('gpt2')}", "model.embd_pdrop=0", *FROZEN)
    before, after = (json.loads(Path(name, "config.json").read_text()) for name in ("published", "run/model"))
    assert before["resid_pdrop"] == 0.1 and {key: after[key] for key in before} == before | {"embd_pdrop": 0}
    with pytest.raises(UserError, match=r"model.resid_pdrop was None and is now 0.0"):
        train_here("model.init_from=published", "model={embd_pdrop: 0, resid_pdrop: 0}", *FROZEN)


def test_a_continued_run_that_began_without_dropout_goes_on_so():
    """An earlier release stored for this recipe what `off` stores today."""
    recipe = f"model.init_from={publish('gpt2')}", "train.steps=4", "eval.samples=0"
    off = "model={resid_pdrop: 0, embd_pdrop: 0, attn_pdrop: 0}"
    train_here(*recipe, off, "run_dir=unbroken")
    train_here(*recipe, off, "train.stop_at_step=2")
    train_here(*recipe)
    assert curve() == curve("unbroken")
    assert load_recipe("run/recipe.yaml").model.resid_pdrop == 0


def test_weights_alone_are_continued_with_the_config_and_tokenizer_of_config_from():
    expected = logits(publish("llama"))
    Path("bare").mkdir()
    shutil.move("published/model.safetensors", "bare")
    edit("published/config.json", num_hidden_layers=3)
    with pytest.raises(UserError, match=r"bare has weights, but no config.json.*model.config_from"):
        train_here("model.init_from=bare")
    with pytest.raises(UserError, match=r"by model.config_from published: it lacks model.layers.2"):
        train_here("model={init_from: bare, config_from: published}")
    with pytest.raises(UserError, match="init_from brings its own config"):
        train_here("model={init_from: published, config_from: published}")
    model = "model={init_from: bare, config_from: published, n_layer: 2}"
    assert planned_model(load_recipe("recipe.yaml", [model])).config.shape.n_layer == 2
    train_here(model, *FROZEN)
    torch.testing.assert_close(logits("run/model"), expected)


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_models_language_model_is_continued_and_the_rest_is_named(kind, capsys):
    publish("llama")  # for its tokenizer
    stock = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **MULTIMODAL[kind])).eval()
    stock.save_pretrained("published")
    planned = planned_model(load_recipe("recipe.yaml", ["model.init_from=published"])).config
    summary = train_here("model.init_from=published", *FROZEN).summary
    torch.testing.assert_close(logits("run/model"), stock(input_ids=IDS).logits, atol=1e-5, rtol=0)
    assert planned.shape.parameters == summary["parameters"]
    said = capsys.readouterr().err
    assert "without its vision model" in said and ("draft head" in said) == (kind == "llava")
    assert not json.loads(Path("run/model/config.json").read_text()).get("num_nextn_predict_layers")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("adapter_config.json", {"peft_type": "LORA"}, "has a PEFT adapter.*merge_and_unload"),
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "quantised with awq.*unquantised model"),
        ("config.json", {"quantization": {"bits": 4}}, "is quantised, and"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_what_is_not_plain_weights_is_refused_by_name(file, content, message):
    path = Path(publish("llama"), file)
    if file == "config.json":
        edit(path, **content)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(UserError, match=message):
        evaluate("published", "corpus.txt")
    with pytest.raises(UserError, match=message):
        train_here("model.init_from=published")


def test_fp8_weights_are_read_as_the_floats_that_they_stand_for():
    weights = load_file(path := f"{publish('llama')}/model.safetensors")
    matrices = {name: (2 * each).to(torch.float8_e4m3fn) for name, each in weights.items() if "_proj" in name}
    scales = {f"{name}_scale_inv": torch.full((len(each) // 16, 2), 0.5) for name, each in matrices.items()}
    save_file(weights | matrices | scales, path, {"format": "pt"})
    edit("published/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    expected = weights | {name: each.float() / 2 for name, each in matrices.items()}
    torch.testing.assert_close(dict(load_model("published").model.state_dict()), expected)
