# It applies to a model with a decoder.
reconstruction_loss_weight: 1
reconstruction:
  _target_: truejepa.losses.pixels.ReconstructionLoss
  delta: 0.002
