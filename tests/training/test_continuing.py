"""The model that comes in is the model that goes out. Stock transformers makes each, and says what is right."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pipeline import UserError, evaluate, generate, load_recipe
from pipeline.model.loading import load_model
from pipeline.runs.lineage import prepare_corpus
from pipeline.training.export import export_checkpoint
from tests.runs_for_tests import RECIPE, pipeline_command, prose, run_command, train_here
from tests.training.published import FROZEN, LAYOUTS, edit, leave_model_out_of_recipe, publish


@pytest.fixture(autouse=True)
def recipe_without_a_model(project):
    leave_model_out_of_recipe()


def assert_same_model(original, export, atol=1e-5):
    old, new = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (original, export))
    ids = torch.randint(40, (2, 16), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(new(ids).logits, old(ids).logits, atol=atol, rtol=0)
    assert new.generation_config == old.generation_config
    for role in ("bos_token_id", "eos_token_id", "pad_token_id"):
        assert getattr(new.config, role) == getattr(old.config, role)
    theirs, ours = map(AutoTokenizer.from_pretrained, (original, export))
    text = f"the cat{theirs.eos_token} sat<|im_start|> on  12"
    assert ours(text)["input_ids"] == theirs(text)["input_ids"]
    for trait in ("special_tokens_map", "chat_template", "padding_side"):
        assert getattr(ours, trait) == getattr(theirs, trait)
    assert set(ours.all_special_tokens) == set(theirs.all_special_tokens)
    assert ours.model_max_length == old.config.max_position_embeddings


@pytest.mark.parametrize("kind", LAYOUTS)
def test_continuing_a_model_for_no_steps_gives_that_model_back(kind):
    train_here(f"model.init_from={publish(kind)}", *FROZEN)
    assert_same_model("published", "run/model")
    assert load_file("run/model/model.safetensors").keys() == load_file("published/model.safetensors").keys()
    assert "published" not in Path("run/model/config.json").read_text()
    ours, theirs = load_model("run/checkpoints/step-1").model, load_model("published").model
    torch.testing.assert_close(ours(torch.arange(16)[None]).logits, theirs(torch.arange(16)[None]).logits)
    assert ours.generation_config == theirs.generation_config


@pytest.mark.slow
def test_continuing_smollm2_gives_it_back():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    train_here(f"model.init_from={name}", *FROZEN, "train.batch_tokens=16", "data.validation=0", "train.compile=false")
    assert_same_model(name, "run/model", atol=1e-3)
    assert load_model("run").tokenizer.start_token == "<|endoftext|>"  # and not its BOS, which opens a turn


def test_an_output_layer_of_its_own_is_kept_whatever_the_config_says():
    edit(f"{publish('llama')}/config.json", tie_word_embeddings=True)
    train_here("model.init_from=published", *FROZEN)
    assert_same_model("published", "run/model")


@pytest.mark.parametrize(("kind", "before", "after"), [("llama", [1], [2]), ("qwen3", [0], [])])
def test_documents_are_framed_as_the_models_were(kind, before, after):
    Path("corpus.txt").write_text("the cat sat")
    ids = before + AutoTokenizer.from_pretrained(publish(kind)).encode("the cat sat", add_special_tokens=False)
    recipe = load_recipe("recipe.yaml", ["model.init_from=published", "data.validation=0"])
    stream = prepare_corpus(recipe, to_train=False).sources[0].train
    assert stream.read(0, len(stream)).tolist() == ids + after
    stock = AutoModelForCausalLM.from_pretrained("published", dtype=torch.float32)
    expected = stock(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    assert evaluate("published", "corpus.txt").loss == pytest.approx(expected, abs=1e-5)


def test_a_tokenizer_that_is_not_really_the_models_is_refused():
    shutil.copytree(publish("llama"), "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    for name in ("lowercases", "no-end"):
        shutil.copytree("published", name, ignore=shutil.ignore_patterns("config.json"))
    edit("lowercases/tokenizer.json", normalizer={"type": "Lowercase"})
    edit("no-end/tokenizer_config.json", eos_token="<s>")
    for model, tokenizer, message in [
        ("bare", None, "has no tokenizer files. Set data.tokenizer"),
        ("bare", "bytes", "ends a text with id 2, which here is no special token"),
        ("published", "bytes", "its ids stand for other tokens"),
        ("published", "lowercases", "it splits text in another way"),
        ("published", "no-end", "its documents are <s>text, and the model's <s>text</s>"),
    ]:
        with pytest.raises(UserError, match=message):
            train_here(f"model.init_from={model}", *([f"data.tokenizer={tokenizer}"] if tokenizer else []))
        assert not Path("run").exists()
    assert train_here("model.init_from=bare", "data.tokenizer=published", *FROZEN).state == "finished"


def test_new_tokens_among_the_spare_rows_get_the_mean_of_the_real_ones():
    tokenizer = AutoTokenizer.from_pretrained(publish("qwen3"))
    real = len(tokenizer)
    tokenizer.add_tokens(["<recipe>", "<poem>"])
    tokenizer.save_pretrained("larger")
    train_here("model.init_from=published", "data.tokenizer=larger", "model.grow=true", *FROZEN)
    old, new = (
        load_file(f"{name}/model.safetensors")["model.embed_tokens.weight"] for name in ("published", "run/model")
    )
    assert len(new) == 320 > real + 2
    torch.testing.assert_close(new[real : real + 2], old[:real].float().mean(0).expand(2, -1))


def test_a_model_that_sees_later_tokens_or_has_unused_weights_is_refused():
    publish("bert", "bert")
    weights = load_file(path := f"{publish('llama')}/model.safetensors")
    save_file(weights | {"model.layers.0.self_attn.q_proj.bias": torch.ones(32)}, path, {"format": "pt"})
    for name, message in [("bert", "sees the tokens that it should predict"), ("published", r"such as .*q_proj\.bias")]:
        with pytest.raises(UserError, match=message):
            evaluate(name, "corpus.txt")
        with pytest.raises(UserError, match=message):
            train_here(f"model.init_from={name}")
        assert not Path("run").exists()


def test_an_export_has_the_rotary_keys_that_transformers_4_reads():
    train_here(f"model.init_from={publish('llama')}", *FROZEN, "model.grow=true", "model.rope_theta=900")
    config = json.loads(Path("run/model/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (900, {"rope_type": "linear", "factor": 2.0})
    assert AutoConfig.from_pretrained("run/model").rope_parameters == config["rope_scaling"] | {"rope_theta": 900}


@pytest.mark.parametrize("name", ["run", "run:best", "run/checkpoints/step-1", "run/model"])
def test_a_run_is_continued_with_its_own_tokenizer(name):
    train_here(f"model.init_from={publish('llama')}", *FROZEN, "checkpoint.keep_best=true")
    train_here(f"model.init_from={name}", "run_dir=next", *FROZEN)
    assert_same_model("published", "next/model")


@pytest.mark.parametrize("tokenizer", ["bytes", "null"])
def test_a_chat_run_is_continued_with_the_recipe_that_made_it(tokenizer):
    chat = "data.chat_template=chatml", "train.steps=1"
    train_here(*chat, "data.tokenizer=bytes", "model={n_layer: 1, n_head: 2, n_embd: 8}", "run_dir=first")
    train_here(*chat, f"data.tokenizer={tokenizer}", "model.init_from=first")
    assert Path("run/model/tokenizer.json").read_text() == Path("first/model/tokenizer.json").read_text()


@pytest.mark.parametrize("recorded", [True, False], ids=["now", "by an earlier release"])
def test_the_context_is_the_one_that_was_trained(recorded):
    Path("recipe.yaml").write_text(RECIPE)
    train_here("model.n_positions=64", "train.steps=2")
    for path in () if recorded else Path("run").glob("*/config.json"):
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if "clm_" not in k}))
    export_checkpoint("run", Path("out"))
    assert [evaluate(name, "corpus.txt").block_size for name in ("run", "run/checkpoints/step-2", "out")] == [16] * 3
    assert evaluate("out", "corpus.txt", block_size=64).block_size == 64
    assert "| Context | 16 tokens |" in Path("out/README.md").read_text()
    assert AutoTokenizer.from_pretrained("out").model_max_length == 16
    prompt, options = prose(words=12), {"temperature": 1, "seed": 0, "max_new_tokens": 30}
    assert generate("out", prompt, **options) == generate("out", prompt[-16:], **options)


OWN_MODEL = """
from transformers import LlamaConfig, LlamaForCausalLM

class HalvedConfig(LlamaConfig):
    model_type = "halved"

class Halved(LlamaForCausalLM):
    config_class = HalvedConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, states: states / 2)
"""


@pytest.mark.slow
def test_a_users_own_model_is_found_from_its_run_and_its_export_carries_its_code(monkeypatch, project):
    Path("recipe.yaml").write_text(RECIPE)
    Path("halved.py").write_text(OWN_MODEL)
    train_here("model.architecture=halved:HalvedConfig", "train.steps=5", "train.verify=false")
    Path("cat.txt").write_text("the cat")
    ours = json.loads(run_command(pipeline_command("eval", "run/checkpoints/step-5", "cat.txt", "--json")).stdout)
    Path("halved.py").unlink()
    monkeypatch.setenv("HF_MODULES_CACHE", str(project / "modules"))
    script = """
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("run/model", trust_remote_code=True)
ids = torch.tensor([[256, *b"the cat"]])
print(model(ids, labels=ids).loss.item())
"""
    assert float(run_command([sys.executable, "-c", script]).stdout) == pytest.approx(ours["loss"], abs=1e-5)


def test_an_average_is_the_mean_of_the_last_checkpoints():
    Path("recipe.yaml").write_text(RECIPE)
    train_here("train.steps=6", "checkpoint={every_steps: 2, keep: 3}")
    export_checkpoint("run", Path("mean"), average=2)
    fourth, sixth, mean = (load_model(name).model.state_dict() for name in ("run/checkpoints/step-4", "run", "mean"))
    torch.testing.assert_close(dict(mean), {name: (fourth[name] + sixth[name]) / 2 for name in sixth})
    card = Path("mean/README.md").read_text()
    assert "mean of those at steps 4, 6" in card and "## Evaluation" not in card
    with pytest.raises(UserError, match="--average should be from 1 to 2"):
        export_checkpoint("run/checkpoints/step-4", Path("more"), average=3)
