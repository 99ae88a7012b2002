# @package _global_
target:
  _target_: truejepa.training.targets.EmaTarget
  # The fraction of the target encoder's weights that each step keeps.
  decay: 0.99
