source: ???
# Windows in a step, over all ranks.
batch_size: 24
window:
  history: ${model.predictor.history}
  num_frames: ${model.num_frames}
  # Steps predicted after the history.
  horizon: 1
  # Of those steps, training reads only this many, drawn anew for each window. 0 reads all.
  targets: 0
  # Frames from one observation to the next.
  stride: 1
  # Adds an observation this many frames after the last, for inverse dynamics and SIGReg.
  far_gap: 0
split:
  by: auto
  validation: 0.05
  held_out: 0.2
  # Validates on episodes of every training group, in place of whole groups.
  stratify: false
# Draws from each group equally often, whatever its size.
balance_groups: false
validation_windows: 256
# On a GPU, keeps all frames in its memory. If they do not fit, their uploads overlap its work.
device_resident: true
# Loader processes for frames that are not resident. Default: 2 for a GPU, and none on a CPU.
num_workers: null
# True computes a frozen encoder's features in every step, in place of caching them on disk.
recompute_features: false
