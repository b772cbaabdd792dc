# SmolLM2-135M on 2.1T tokens. Not run at this size, and its dataset has not been loaded.
# From text/pretraining/smollm2/config_smollm2_135M.yaml in huggingface/smollm. Where it departs from that:
# - Data. The config reads a folder of mixed tokens, and doesn't say what is in it. This reads FineWeb-Edu alone.
# - The tokenizer is the published model's, where the config names HuggingFaceTB/cosmo2-tokenizer.
# - All first weights have the config's one deviation, drawn as transformers draws them.
data:
  sources:
    - {name: fineweb-edu, hub: HuggingFaceFW/fineweb-edu}
  validation: 0.0001
  tokenizer: HuggingFaceTB/SmolLM2-135M
  block_size: 2048
model:
  architecture: llama
  n_layer: 30
  n_head: 9
  n_kv_head: 3
  n_embd: 576
  n_inner: 1536
  rope_theta: 10000
  initializer_range: 0.041666666666666664
train: {batch_tokens: 1048576}
optimizer: {lr: 3e-3, weight_decay: 0.01, decay: [matrices, embeddings, norms], schedule: wsd, warmup_steps: 2000, decay_fraction: 0}
stages:
  - {name: stable, steps: 1600K}
  - {name: anneal, steps: 400K, lr: [1, 0]}
checkpoint: {every_steps: 2000}
eval: {every_steps: 1000}
