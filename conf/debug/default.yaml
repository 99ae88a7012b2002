# @package _global_
# A short eager run in one process, which stops at the operation that first gives a NaN gradient.
data:
  num_workers: 0
trainer:
  max_steps: 20
  devices: 1
  compile: false
  detect_anomaly: true
  log_every_n_steps: 1
evaluate: false
