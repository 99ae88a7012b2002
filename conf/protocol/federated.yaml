_target_: truejepa.protocols.federated.run.Federated
# One for each group of episodes that trains. A number shares the groups out among so many.
participants: null
# They divide trainer.max_steps, which each participant takes.
rounds: 10
# CPU threads of each process. Sums round differently under another number, so it does not follow the ranks.
threads: 1

# Public frames, apart from all of the data.
probe:
  # For a simulator, null is that simulator under another seed. A directory must be exportable.
  source: null
  landmarks: 256
  # If given, a probe with another hash is refused.
  sha256: null

anchor:
  weight: 1
  # Landmarks in each step.
  per_step: 16
  # The latents of the round's shared model, or of the initial one.
  targets: current
  # An untrained model has nothing worth holding on to.
  first_round: 2

# The heads of loss terms keep their initial weights, so every participant must bring its latents to one frame.
pin_heads: true

# Nesterov momentum on the mean update.
outer:
  lr: 1.5
  momentum: 0.5

# A further run for each level. The noise can be replayed from the seed: it is not differential privacy.
noise:
  # The bound on an update's norm at the full learning rate. null is the model's largest in each round.
  clip: null
  # The noise's norm over that bound. The verdict takes the lowest that outweighs every update.
  levels: [1.1]

controls: [naive_fedavg, local_only, central]
# Factors on each control's learning rates, so that it can be tuned as the model is.
rates:
  naive_fedavg: 1
  local_only: 1
  central: 1
