# @package _global_
# The default. Distractors keep an untrained encoder from reading the state, so a margin can exist.
data:
  source: synthetic-dynamic://swipe-dot?n_episodes=1280&distractors=3
  window:
    far_gap: 12

trainer:
  max_steps: 3000
