defaults:
  - data: default
  - model: tiny
  - model/predictor: mlp
  - model/decoder: none
  - model/target: shared
  - loss: [prediction, sigreg, inverse_dynamics, reconstruction, tactile, masked_prediction]
  - model/encoder: vit
  - head: none
  - augmentation: none
  - evaluator: [latents, rollout, closed_loop, contact, lpips, films]
  - planner: cem
  - protocol: central
  - optimizer/algorithm: null
  - trainer: default
  - callbacks: null
  - logger: csv
  - run_folder
  - _self_
  - experiment: swipe_dot_clutter
  - debug: null
  - override hydra/launcher: local

# Changes weights and sampling, never the data or its split.
seed: 0
# A checkpoint to go on from. A run in the same hydra.run.dir finds its own.
ckpt_path: null
# A run or a bundle whose weights a new run starts from.
init_from: null
# False skips the evaluation after training.
evaluate: true
# What a job returns to Hydra's sweeper: a metric of the report, val/NAME, or a list of them.
optimized_metric: null
# The recipe that a sweep's comparison holds the others against. Default: the one nearest the defaults.
baseline: null
# The metric that decides it. Default: as for `truejepa compare`.
primary: null
# Modules that register Gymnasium envs or encoders of your own.
env_modules: []

optimizer:
  lr: 5e-4
  # Above 0, weight matrices take Muon steps at this rate.
  muon_lr: 0
  weight_decay: 0.01
  betas: [0.9, 0.95]
  warmup: 0.1
