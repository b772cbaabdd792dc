run_dir: run
data:
  sources: [{files: rows.jsonl, format: tokens}]
  validation: 0
  tokenizer: bytes
  block_size: 16
  cache_dir: cache
model: {architecture: llama4_text, n_layer: 1, n_head: 2, n_embd: 4, n_inner: 4, initializer_range: 0.5, config: {num_local_experts: 4, intermediate_size_mlp: 4, router_aux_loss_coef: 1.0}}
train: {steps: 10, batch_tokens: 64}
trackers: []
eval: {samples: 0}
optimizer: {lr: 3e-2}
