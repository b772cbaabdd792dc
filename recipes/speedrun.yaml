# Our dense model that learns most for its FLOPs, at GPT-2 124M's size, on the FineWeb tokens of llm.c. NOT RUN YET.
# It aims for their loss of 3.28 in 2.4B tokens, as modded-nanogpt's eighth record did. llm.c takes 10B.
# The optimizer's settings were tuned on a small run (docs/performance.md), and its three `base_` keys scale them to
# the width, batch and length that you give. Here Muon gets a rate of 0.016 and a momentum of 0.95, where that record
# has 0.02 and 0.95. Before a long run, sweep optimizer.muon_lr and optimizer.lr.
data:
  sources:
    - name: fineweb
      files: hf://datasets/kjj0/fineweb10B-gpt2/fineweb_train_*.bin
      format: tokens
  validation:
    - name: fineweb-validation
      files: hf://datasets/kjj0/fineweb10B-gpt2/fineweb_val_000000.bin
      format: tokens
  tokenizer: openai-community/gpt2
  block_size: 1024
# As in that record, the output layer adds 39M parameters to the 124M, and no FLOPs.
model:
  architecture: qwen3
  n_layer: 12
  n_head: 6
  n_embd: 768
  tie_word_embeddings: false
  rope_theta: 1000000
  init: local
train:
  tokens: 2.4B
  batch_tokens: 524288
optimizer:
  name: muon
  muon_lr: 0.012
  muon_momentum: 0.89
  muon_weight_decay: 0.08
  lr: 0.016
  betas: [0.65, 0.99]
  weight_decay: 0
  base_width: 96
  base_batch_tokens: 4096
  base_tokens: 2M
  schedule: wsd
  decay_fraction: 0.7
eval: {every_steps: 125, max_tokens: 10485760, subset: first, target_loss: 3.28}
