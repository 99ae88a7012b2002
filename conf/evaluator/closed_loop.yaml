closed_loop:
  _target_: truejepa.evaluation.closed_loop.ClosedLoopEvaluator
  planner: ${planner}
  episodes: 100
  steps: 20
  tolerance: 0.05
  seed: 0
