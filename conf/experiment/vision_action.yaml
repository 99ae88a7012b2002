# @package _global_
# All eight families of metrics on the built-in envs. It is a quick look, and below the protocol.
defaults:
  - /tasks: [swipe_dot]
  - /study: [scaling, continual, score, context, navigation, blackout, generalization, sparsity]
  - override /protocol: benchmark

data:
  source: ${tasks.clutter.source}
  window:
    far_gap: 12

model:
  depth: 2

loss:
  sigreg_loss_weight: 1e-4

optimizer:
  lr: 2e-3
  muon_lr: 0.02

planner:
  bfloat16: true

trainer:
  max_steps: 1000

protocol:
  seeds: 1
