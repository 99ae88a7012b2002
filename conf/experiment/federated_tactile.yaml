# @package _global_
# Six recording sessions of the grasp simulator take part, and two more are never seen.
defaults:
  - tactile
  - override /protocol: federated
  - _self_

data:
  source: synthetic-tactile://grasp?n_episodes=1000&steps=24&sessions=8
  batch_size: 32

trainer:
  max_steps: 300

protocol:
  rounds: 6
  anchor:
    # As small as the other terms on latents.
    weight: 0.03
  outer:
    lr: 1

evaluator:
  contact:
    max_windows: 512
