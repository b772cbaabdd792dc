run_dir: run
data: {sources: corpus.txt, tokenizer: bytes, block_size: 16, validation: 0.05, cache_dir: cache}
model: {architecture: "mistral:Mistral", n_layer: 1, n_head: 2, n_kv_head: 1, n_embd: 8}
train: {steps: 10, batch_tokens: 64}
optimizer: {lr: 1e-2, warmup_steps: 2}
eval: {samples: 0}
trackers: []
