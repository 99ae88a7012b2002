rollout:
  _target_: truejepa.evaluation.rollout.RolloutEvaluator
  horizon: 4
  max_windows: 1024
