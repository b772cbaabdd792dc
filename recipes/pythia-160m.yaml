# Pythia-160M on 300B tokens, with its 154 checkpoints. Not run at this size, and its dataset has not been loaded.
# From models/160M/pythia-160m.yml and README.md in EleutherAI/pythia. Where it departs from them:
# - Data. This reads the deduplicated Pile, as Pythia-160M-deduped did, but in an order of its own.
# - All matrices begin with the deviation of their `small_init`. Theirs has another for each layer's two outputs.
# - The precision is the best that the GPU has, and theirs was fp16.
data:
  sources:
    - {name: pile, hub: EleutherAI/the_pile_deduplicated}
  validation: 0.0001
  tokenizer: EleutherAI/pythia-160m
  block_size: 2048
model:
  architecture: gpt_neox
  n_layer: 12
  n_head: 12
  n_embd: 768
  n_inner: 3072
  vocab_size: 50304
  initializer_range: 0.0228
  tie_word_embeddings: false
  config: {use_parallel_residual: true, rope_parameters: {partial_rotary_factor: 0.25}}
train: {steps: 143000, batch_tokens: 2097152}
optimizer: {lr: 6e-4, warmup_steps: 1430}
checkpoint: {keep_every_steps: 1000, keep_steps: [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512]}
eval: {every_steps: 1000}
