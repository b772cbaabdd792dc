"""Tiny stock models that between them have each trait that inference could get wrong."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_GATED = {"num_key_value_heads": 1, "intermediate_size": 64, "head_dim": 16}
FAMILIES = {
    "gpt2": ("gpt2", {}),
    "eager attention": ("gpt2", {"attn_implementation": "eager"}),
    "llama": ("llama", _GATED),
    "a narrow window": ("mistral", _GATED | {"sliding_window": 4}),
    "gemma2": ("gemma2", _GATED | {"sliding_window": 14, "final_logit_softcapping": 2.0}),
    "scaled logits": ("granite", _GATED | {"logits_scaling": 3.0}),
    "biased logits": ("phi", {"intermediate_size": 64}),
    "experts": ("mixtral", _GATED | {"num_local_experts": 4}),
    "alibi": ("bloom", {}),
    "a recurrent state": ("mamba", {}),
    "no cache": ("rwkv", {"attention_hidden_size": 32, "intermediate_size": 64}),
}


def tiny_model(family):
    """Over bytes. Its weights are large, since fresh ones hide a leak."""
    kind, settings = FAMILIES[family]
    shape = {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, bos_token_id=256, eos_token_id=256, **shape, **settings)
    )
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False)
