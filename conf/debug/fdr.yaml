# @package _global_
# Lightning's fast_dev_run: one training batch and one validation batch, and nothing is saved.
trainer:
  fast_dev_run: true
