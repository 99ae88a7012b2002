# @package _global_
# How far a goal is by the actions that it takes, for worlds where the straight way is blocked.
model:
  head:
    kind: distance
    width: 256
    dimensions: 32
    # What a plan pays for the length of its actions. 0 takes the fastest way, and more a straighter one.
    effort: 0.5

loss:
  distance_loss_weight: 1
  distance:
    _target_: truejepa.losses.distance.DistanceLoss
    # Against stretching a step.
    stiffness: 4
