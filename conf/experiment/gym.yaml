# @package _global_
# One agent for one Gymnasium env, such as data.source=gym://MiniGrid-Empty-Random-6x6-v0.
defaults:
  - override /head: reward
  - override /protocol: online

data:
  batch_size: 16
  window:
    horizon: 3

model:
  depth: 2
  # One frame shows no speed.
  num_frames: 2
  tubelet: 2

loss:
  inverse_dynamics_loss_weight: 1
  reward_loss_weight: 10

optimizer:
  lr: 2e-3
  muon_lr: 0.02

planner:
  samples: 32
  iterations: 2
  elites: 4

trainer:
  max_steps: 2000
