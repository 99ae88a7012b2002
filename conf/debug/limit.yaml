# @package _global_
# The whole job, evaluation included, after a few steps.
trainer:
  max_steps: 20
  limit_val_batches: 1
