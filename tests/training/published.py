"""Small models as stock transformers saves them, to be continued."""

import json
from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from pipeline.tokenization.tokenizer import load_tokenizer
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


IDS_OF_ONE_BLOCK = [256, *b"the cat sat on a"]


def train_with_trainer(kind, output_dir, schedule="constant"):
    """Three steps of transformers' Trainer, at a learning rate of 0.01, all on the same block of bytes."""
    torch.manual_seed(0)
    own = {
        "gpt2": dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
        "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.0}
        | {"num_key_value_heads": 1},
        "qwen2_moe": {"num_experts": 2, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0, "qkv_bias": False}
        | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "num_key_value_heads": 1},
    }
    ids = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE | ids | own[kind]))
    settings = {"learning_rate": 1e-2, "lr_scheduler_type": schedule, "weight_decay": 0.3, "adam_epsilon": 1e-5}
    arguments = TrainingArguments(output_dir, max_steps=3, save_steps=2, use_cpu=True, disable_tqdm=True, **settings)
    rows = [{"input_ids": IDS_OF_ONE_BLOCK, "labels": IDS_OF_ONE_BLOCK}]
    Trainer(model, arguments, default_data_collator, rows, processing_class=load_tokenizer("bytes").pretrained).train()
    AcceleratorState._reset_state(reset_partial_state=True)  # which is global, and would outlive the test
