run_dir: run
data:
  sources: [a.jsonl, b.jsonl]
  validation: 0.15
  tokenizer: bytes
  parse_special_tokens: true
  block_size: 8
  cache_dir: cache
model: {n_layer: 1, n_head: 2, n_embd: 4, mask_documents: true, initializer_range: 0.5}
train: {steps: 10, batch_tokens: 128}
optimizer: {lr: 1e-2}
eval: {tasks: quiz.jsonl, max_tokens: 64, samples: 0}
trackers: []
