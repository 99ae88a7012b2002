latents:
  _target_: truejepa.evaluation.latents.LatentEvaluator
  max_windows: 8192
  fit_windows_per_dim: 64
  # The state axes that the gates read, by name or index, such as [x,y]. null selects all.
  state_axes: null
