# A Llama of 1.17B parameters on 100B tokens of FineWeb-Edu. Not run at this size.
# The shape, learning rate, its floor, the warm-up and the batch are those of TinyLlama 1.1B (jzhang38/TinyLlama), which
# trained for 3T tokens. The tokenizer is SmolLM2's, whose larger vocabulary adds 70M parameters.
extends: llama-360m
model: {n_layer: 22, n_head: 32, n_kv_head: 4, n_embd: 2048, n_inner: 5632, rope_theta: 10000, tie_word_embeddings: false}
train: {tokens: 100B, batch_tokens: 2097152}
optimizer: {lr: 4e-4, weight_decay: 0.1, schedule: cosine, min_lr_fraction: 0.1, warmup_steps: 2000}
