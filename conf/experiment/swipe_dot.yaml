# @package _global_
# So easy that an untrained encoder scores above 0.95. Expect the verdict `inconclusive`.
data:
  source: synthetic-dynamic://swipe-dot?n_episodes=256
  batch_size: 32

trainer:
  max_steps: 750
  val_check_interval: 125
