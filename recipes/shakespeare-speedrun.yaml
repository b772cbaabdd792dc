# The model of `shakespeare`, to a loss of 1.88 on the text's last tenth in half the tokens.
# It was tuned on the first eight tenths, against the ninth.
extends: shakespeare
model: {init: local}
train:
  tokens: 189952
  batch_tokens: 512
optimizer:
  muon_lr: 0.013
  muon_momentum: 0.88
  muon_weight_decay: 0
  lr: 8e-3
  position_lr_fraction: 0.1
  weight_decay: 0
eval: {target_loss: 1.88}
