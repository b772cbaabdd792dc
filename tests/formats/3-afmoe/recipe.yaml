run_dir: run
data:
  sources: [{files: rows.jsonl, format: tokens}]
  validation: 0
  tokenizer: bytes
  block_size: 16
  cache_dir: cache
model: {architecture: afmoe, n_layer: 1, n_head: 2, n_embd: 4, n_inner: 4, initializer_range: 0.5, config: {num_experts: 4, num_experts_per_tok: 2, num_dense_layers: 0, num_shared_experts: 1}}
train: {steps: 10, batch_tokens: 64}
trackers: []
eval: {samples: 0}
optimizer: {lr: 3e-2}
