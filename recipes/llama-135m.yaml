# A Llama of 135M parameters on 10B tokens of FineWeb-Edu. Not run at this size.
# What the settings rest on:
# - The shape, tokenizer, rope_theta and initial deviation are those in HuggingFaceTB/SmolLM2-135M's config.json.
#   That rope_theta is for its final, longer context. It was pretrained with 10,000, as `smollm2-135m` is.
# - The learning rate, weight decay, schedule, context and batch are those of config_smollm1_135M.yaml in
#   huggingface/smollm, which has the same shape and trained for far longer.
# - The length is gpt2-small's, so that the two can be compared, and the warm-up is shortened to suit it.
data:
  sources:
    - hub: HuggingFaceFW/fineweb-edu
      config: sample-10BT
  validation: 0.001
  tokenizer: HuggingFaceTB/SmolLM2-135M
  block_size: 2048
model:
  architecture: llama
  n_layer: 30
  n_head: 9
  n_kv_head: 3
  n_embd: 576
  n_inner: 1536
  rope_theta: 100000
  initializer_range: 0.041666666666666664
train:
  tokens: 10B
  batch_tokens: 1048576
optimizer:
  lr: 3e-3
  weight_decay: 0.01
  schedule: wsd
  warmup_steps: 500
  decay_fraction: 0.2
checkpoint: {keep_every_steps: 2500}
