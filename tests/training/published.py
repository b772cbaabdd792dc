"""Small models as stock transformers saves them, to be continued."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from tests.runs_for_tests import RECIPE, prose

FROZEN = "optimizer.lr=1e-30", "train.steps=1", "eval.samples=0", "train.verify=false"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE |= {"max_position_embeddings": 32, "initializer_range": 0.3}
LLAMA_IDS = {"vocab_size": 80, "bos_token_id": 1, "eos_token_id": 2, "num_key_value_heads": 1}
LAYOUTS = {
    "llama": LLAMA_IDS | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    "mixtral": LLAMA_IDS | {"num_local_experts": 3},
    "glm4_moe": LLAMA_IDS | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3": {"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 2, "num_key_value_heads": 1, "head_dim": 16}
    | {"tie_word_embeddings": True},
}


def leave_model_out_of_recipe():
    Path("recipe.yaml").write_text(RECIPE.replace("model: ", "#").replace("tokenizer: bytes, ", ""))


def trained_bpe(special, pre_tokenizer, decoder, alphabet):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, decoder
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([prose()], trainer)
    return backend


def publish(kind, folder="published", **settings):
    """A Qwen3 has a chat model's tokenizer and settings. The others' tokenizer adds a BOS, as Llama's does."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **SHAPE | LAYOUTS.get(kind, LLAMA_IDS) | settings)
    )
    if kind == "qwen3":
        level = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend = trained_bpe(
            ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], level, decoders.ByteLevel(), level.alphabet()
        )
        roles = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": TEMPLATE}
        model.generation_config = GenerationConfig(eos_token_id=[2, 0], do_sample=True, temperature=0.6, top_k=20)
        model.to(torch.bfloat16)
    else:
        backend = trained_bpe(["<unk>", "<s>", "</s>"], pre_tokenizers.Metaspace(), decoders.Metaspace(), [])
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "padding_side": "left"}
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_()
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    return folder


def edit(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))
