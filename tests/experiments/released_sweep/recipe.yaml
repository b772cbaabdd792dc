# The sweep in out/ was trained by a release, which recorded no fingerprints. Never regenerate it.
data: {sources: [{files: a.txt, weight: 1}, {files: b.txt, weight: 1}], tokenizer: bytes, block_size: 8, validation: 0.1}
model: {n_layer: 1, n_head: 1, n_embd: 2}
train: {steps: 2, batch_tokens: 32}
eval: {samples: 0}
trackers: []
