# @package _global_
# All eight families at the protocol's size, on the built-in envs.
defaults: [vision_action, _self_]

protocol:
  seeds: 5
