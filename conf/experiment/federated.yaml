# @package _global_
# Cluttered swipe-dot at eight sites, whose cameras differ in colour and in how they are mounted.
defaults:
  - override /protocol: federated

data:
  source: synthetic-dynamic://swipe-dot-sites?sites=8&n_episodes=1920&distractors=3
  window:
    far_gap: 12
  split:
    by: episode
  validation_windows: 1024

model:
  depth: 2

# At each site SIGReg spreads the latents over every direction, also those in which others keep the state.
loss:
  sigreg_loss_weight: 1e-4

optimizer:
  lr: 2e-3
  muon_lr: 0.03

trainer:
  max_steps: 600

protocol:
  noise:
    clip: 30
  rates:
    # The best of 1, 2, 4 and 8 on validation episodes.
    naive_fedavg: 4
