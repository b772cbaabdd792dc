# OLMoE-1B-7B, with 8 of 64 experts active: 5T tokens, then an anneal of 100B. Not run, and its dataset has not been loaded.
# From configs/OLMoE-1B-7B-0924.yml and configs/ablations/olmoe-8x1b-newhp-newds-final-anneal.yml in allenai/OLMoE.
# Where it departs from them:
# - Data. They list files of tokens. This reads the published mix as it comes.
# - The first stage ends with its schedule. Their config only limits it to two epochs.
# - The routers have no z-loss, where theirs has a weight of 0.001. First weights are not cut off at three deviations.
# Their router loss has a weight of 0.01, in MegaBlocks, which also divides it by the 8 experts of each token.
# It doesn't fit one GPU of 80 GB. This launch fits it:
#   pipeline submit olmoe-1b-7b --nodes 32 --gpus-per-node 8 --gpu h100 --launch hsdp
data:
  sources:
    - {name: olmoe-mix, hub: allenai/OLMoE-mix-0924}
  validation: 0.0001
  tokenizer: allenai/OLMoE-1B-7B-0924
  block_size: 4096
model:
  architecture: olmoe
  n_layer: 16
  n_head: 16
  n_embd: 2048
  n_inner: 1024
  vocab_size: 50304
  tie_word_embeddings: false
  config: {num_experts: 64, num_experts_per_tok: 8, router_aux_loss_coef: 0.00125}
train: {batch_tokens: 4194304}
optimizer: {lr: 4e-4, decay: [matrices, embeddings, norms], warmup_steps: 2500, schedule_tokens: 5T}
stages:
  - {name: main, tokens: 5T}
  - {name: anneal, tokens: 100B, lr: [0.1, 0]}
eval: {every_steps: 5000}
