# @package _global_
# A camera and two fingers, in recording sessions that drift. A quarter of the sessions is never seen.
defaults:
  - override /model/decoder: painter
  - override /augmentation: sessions

data:
  source: synthetic-tactile://grasp?n_episodes=4000&steps=24&sessions=32&long_episodes=3
  batch_size: 96
  window:
    horizon: 8
    targets: 1
  split:
    stratify: true
    validation: 0.15
    held_out: 0.25
  balance_groups: true

model:
  depth: 2
  patch_size: 24
  predictor:
    expansion: 3
  camera_stem: 48
  subtract_reference: true
  white_balance: true

# Pixel errors on the 0–1 scale are small, so the terms on latents get small weights.
loss:
  prediction_loss_weight: 0.03
  sigreg_loss_weight: 1e-4
  inverse_dynamics_loss_weight: 0

optimizer:
  lr: 2e-3
  muon_lr: 0.015
  weight_decay: 0.03
  warmup: 0.05

trainer:
  max_steps: 6000
  val_check_interval: 1000
  log_every_n_steps: 100
