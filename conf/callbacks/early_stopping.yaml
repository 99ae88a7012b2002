early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/state_probe_r2
  mode: max
  # Validations without an improvement.
  patience: 3
