# @package _global_
# The work that `make bench` also gives to stable-worldmodel's LeWM: 32 windows of 4 frames.
defaults:
  - override /model/predictor: transformer
  - override /loss: [prediction, sigreg]

data:
  source: synthetic-dynamic://swipe-dot?n_episodes=256
  batch_size: 32

model:
  predictor:
    pooled: true

loss:
  sigreg_loss_weight: 0.02
  sigreg:
    directions: 1024

optimizer:
  lr: 1e-4

trainer:
  max_steps: 500
  val_check_interval: 500
