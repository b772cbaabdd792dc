"""Stock transformers can write text with any export, and stops where the model ends it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, GenerationConfig

from pipeline.evaluation.answering import write_answers
from pipeline.evaluation.predictor import Predictor
from pipeline.model.loading import load_model
from pipeline.runtime.processes import Processes
from pipeline.tasks.harness import GenerationRequest
from pipeline.training.export import export_checkpoint
from tests.runs_for_tests import train_here
from tests.training.published import FROZEN, edit, leave_model_out_of_recipe, publish

END_OF_TEXT, END_OF_TURN = 0, 2


@pytest.fixture(autouse=True)
def recipe_without_a_model(project):
    leave_model_out_of_recipe()


def end_tokens(folder):
    named = [kind.from_pretrained(folder).eos_token_id for kind in (GenerationConfig, AutoConfig)]
    assert named[0] == named[1]
    return named[0]


def test_a_base_model_tuned_with_its_own_template_stops_at_the_end_of_a_turn_and_so_do_its_descendants():
    publish("qwen3", eos_token_id=END_OF_TEXT, max_position_embeddings=64)
    edit("published/generation_config.json", eos_token_id=END_OF_TEXT)
    edit("published/tokenizer_config.json", eos_token="<|endoftext|>")
    template = Path("published/chat_template.jinja")
    template.write_text(template.read_text() + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}")
    messages = [{"role": "user", "content": "the"}, {"role": "assistant", "content": "cat"}]
    Path("chats.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * 9)
    chat = "data={sources: [{files: chats.jsonl, format: chat}], block_size: 64, validation: 0}"
    train_here("model.init_from=published", chat, *FROZEN)
    assert end_tokens("run/model") == [END_OF_TURN, END_OF_TEXT]

    for name in ("setup/generation_config.json", "model/generation_config.json", "model/config.json"):
        edit(f"run/{name}", eos_token_id=END_OF_TEXT)  # as an earlier release left them
    export_checkpoint("run", Path("again"))
    train_here("model.init_from=run", "run_dir=child", *FROZEN)
    train_here("model.init_from=" + shutil.copytree("run/model", "copy"), "run_dir=of-copy", *FROZEN)
    for folder in ("again", "child/model", "of-copy/model"):
        assert end_tokens(folder) == [END_OF_TURN, END_OF_TEXT]


@pytest.mark.parametrize("end", [50256, 30], ids=["outside the vocabulary", "ordinary text"])
def test_special_tokens_of_another_vocabulary_are_corrected(end, capsys):
    publish("gpt2", bos_token_id=50256, eos_token_id=end, pad_token_id=50256)
    train_here("model.init_from=published", *FROZEN)
    generation = GenerationConfig.from_pretrained("run/model")
    assert (generation.bos_token_id, end_tokens("run/model"), generation.pad_token_id) == (1, 2, None)
    assert f"ends a text with id {end}" in capsys.readouterr().err


def test_a_model_whose_end_token_is_a_special_one_that_ends_nothing_also_stops_at_its_tokenizers():
    publish("llama", eos_token_id=0)  # <unk>
    train_here("model.init_from=published", *FROZEN)
    assert end_tokens("run/model") == [2, 0]


def test_the_pipeline_needs_no_arguments_and_a_grown_model_may_write_more(reference):
    torch.manual_seed(0)
    text = transformers.pipeline("text-generation", str(reference / "model"))("the")[0]["generated_text"]
    assert text.startswith("the") and len(text) == 16
    train_here(f"model.init_from={reference}", "model.grow=true", "data.block_size=32", *FROZEN)
    assert GenerationConfig.from_pretrained("run/model").max_length == 32


def test_an_answer_to_a_task_ends_at_any_of_the_models_end_tokens():
    loaded = load_model(publish("llama"))
    prompt = torch.tensor([loaded.tokenizer.as_prompt(loaded.tokenizer.encode("the cat"))])
    spare_ids = list(range(loaded.tokenizer.vocab_size, loaded.model.config.vocab_size))
    written = loaded.model.generate(prompt, max_new_tokens=6, suppress_tokens=spare_ids)[0, prompt.shape[1] :].tolist()
    loaded.model.generation_config.eos_token_id = [2, written[3]]
    request = GenerationRequest("the cat", until=(), max_new_tokens=6, temperature=0, top_k=None, top_p=1.0)
    answers = write_answers(
        [request], loaded.tokenizer, Predictor(loaded.model), 32, True, Processes(), lambda sums: sums, lambda _: None
    )
    assert answers == [loaded.tokenizer.backend.decode(written[: written.index(written[3])])]
