# @package _global_
# Reward, end and value, so that the planner can act where there is no goal image.
model:
  head:
    kind: reward
    width: 256
    discount: 0.9

loss:
  reward_loss_weight: 1
  reward:
    _target_: truejepa.losses.reward.RewardLoss
