inverse_dynamics_loss_weight: 3
inverse_dynamics:
  _target_: truejepa.losses.inverse_dynamics.InverseDynamicsLoss
  hidden_dim: 256
  optional: false
