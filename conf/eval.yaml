defaults:
  - evaluator: [latents, rollout, closed_loop, contact, lpips, films]
  - planner: cem
  - trainer: default
  - logger: null
  - run_folder
  - _self_
  - override hydra/launcher: local

ckpt_path: null
# In place of a checkpoint, the adapter of a model from any code base: +model._target_=MODULE.CLASS.
model: null
# The same architecture with untrained weights, likewise. Without it, `model` cannot pass.
control: null
# The ids of the episodes that `model` was trained on, or a text file of them. [] is none, and null unknown.
trained_on: null
# The training seed of `model`. It also seeds the weights that an adapter draws.
seed: 0
# What a job returns to Hydra's sweeper: a metric of the report, val/NAME, or a list of them.
optimized_metric: null
# The recipe that a sweep's comparison holds the others against. Default: the one nearest the defaults.
baseline: null
# The metric that decides it. Default: as for `truejepa compare`.
primary: null
# Modules that register Gymnasium envs of your own.
env_modules: []

data:
  # Without one, the held-out episodes of the data that the model was trained on.
  source: null
  # The training data, if it has moved or a bundle omits its path.
  training_source: null
  # The rest applies to `model` only. Frames from one observation to the next. Default: 1.
  stride: null
  # As in training, such as +data.split.by=episode. Default: that of training.
  split: null
  # The maximum number of observations in one call of `encode`. Default: 64.
  batch_size: null
