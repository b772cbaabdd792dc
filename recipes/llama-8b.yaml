# A Llama of 7.4B parameters on FineWeb-Edu. Not run at this size.
# The layers and the rotary base are Llama 3 8B's. The tokenizer is SmolLM2's, whose smaller vocabulary saves 0.6B.
extends: llama-1b
data:
  sources:
    - hub: HuggingFaceFW/fineweb-edu
      config: sample-350BT
  validation: 0.0001
  block_size: 8192
model: {n_layer: 32, n_head: 32, n_kv_head: 8, n_embd: 4096, n_inner: 14336, rope_theta: 500000, initializer_range: 0.02}
train: {tokens: 300B, batch_tokens: 4194304}
optimizer: {lr: 3e-4}
checkpoint: {keep: 2}
