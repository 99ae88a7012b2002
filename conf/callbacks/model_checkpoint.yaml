# Keeps checkpoints/best.ckpt beside last.ckpt.
model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  monitor: val/state_probe_r2
  mode: max
  filename: best
  enable_version_counter: false
