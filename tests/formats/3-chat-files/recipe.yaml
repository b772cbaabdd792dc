run_dir: run
data:
  sources: [{files: chats.jsonl, format: chat, skip_bad_rows: true}]
  validation: 0.1
  tokenizer: bytes
  block_size: 128
  cache_dir: cache
  chat_template: template.jinja
model: {architecture: llama, n_layer: 1, n_head: 2, n_embd: 4, n_inner: 8}
train: {steps: 10, batch_tokens: 256}
trackers: []
eval: {samples: 0}
optimizer: {lr: 1e-2}
