data:
  source: synthetic-dynamic://swipe-dot?n_episodes=10&steps=4&image_size=8
  batch_size: 24
  window:
    history: 1
    num_frames: 1
    horizon: 1
    targets: 0
    stride: 1
    far_gap: 0
  split:
    by: auto
    validation: 0.05
    held_out: 0.2
    stratify: false
  balance_groups: false
  validation_windows: 256
  num_workers: 0
model:
  latent_dim: 8
  depth: 1
  num_heads: 2
  patch_size: 4
  num_frames: 1
  tubelet: 1
  camera_stem: 0
  subtract_reference: false
  white_balance: false
  predictor:
    kind: mlp
    history: 1
    depth: 2
    expansion: 2
  decoder: null
loss:
  prediction_loss_weight: 1
  prediction:
    _target_: truejepa.losses.prediction.PredictionLoss
    stop_gradient: false
  sigreg_loss_weight: 0.001
  sigreg:
    _target_: truejepa.losses.sigreg.SIGReg
    directions: 64
  inverse_dynamics_loss_weight: 3
  inverse_dynamics:
    _target_: truejepa.losses.inverse_dynamics.InverseDynamicsLoss
    hidden_dim: 8
    optional: false
  reconstruction_loss_weight: 1
  reconstruction:
    _target_: truejepa.losses.pixels.ReconstructionLoss
    delta: 0.002
  tactile_contact_loss_weight: 0.25
  tactile_contact:
    _target_: truejepa.losses.pixels.ContactLoss
    delta: 0.002
  tactile_false_contact_loss_weight: 0
  tactile_false_contact:
    _target_: truejepa.losses.pixels.FalseContactLoss
    margin: 0.05
  tactile_energy_match_loss_weight: 0
  tactile_energy_match:
    _target_: truejepa.losses.pixels.EnergyMatchLoss
augmentation:
  gain: 0
  tint: 0
  shift: 0
  roll: 0
  zoom: 0
evaluator:
  latents:
    _target_: truejepa.evaluation.latents.LatentEvaluator
    max_windows: 8192
    fit_windows_per_dim: 64
  rollout:
    _target_: truejepa.evaluation.rollout.RolloutEvaluator
    horizon: 4
    max_windows: 1024
  closed_loop:
    _target_: truejepa.evaluation.closed_loop.ClosedLoopEvaluator
    planner:
      _target_: truejepa.planning.planners.CEM
      horizon: 4
      samples: 64
      iterations: 3
      initial_std: 0.7
      elites: 8
    episodes: 3
    steps: 2
    tolerance: 0.05
    seed: 0
  contact:
    _target_: truejepa.evaluation.contact.ContactEvaluator
    horizon: 8
    max_windows: 2048
  lpips:
    _target_: truejepa.evaluation.perceptual.PerceptualEvaluator
    horizon: 8
    max_windows: 128
    weights: null
  films:
    _target_: truejepa.evaluation.films.FilmEvaluator
    episodes: 2
    seconds: 40
    horizon: 8
planner:
  _target_: truejepa.planning.planners.CEM
  horizon: 4
  samples: 64
  iterations: 3
  initial_std: 0.7
  elites: 8
protocol:
  _target_: truejepa.protocols.central.train_central
  _partial_: true
trainer:
  max_steps: 2
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: auto
  compile: auto
  gradient_clip_val: null
  val_check_interval: 250
  log_every_n_steps: 25
seed: 0
optimizer:
  lr: 0.0005
  muon_lr: 0
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.95
  warmup: 0.1
