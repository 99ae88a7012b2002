# @package _global_
# Prints the time spent in each hook. trainer.profiler=pytorch times each operator.
trainer:
  max_steps: 100
  profiler: simple
evaluate: false
