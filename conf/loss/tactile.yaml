# They apply to a model with a decoder, on data with touch.
tactile_contact_loss_weight: 0.25
tactile_contact:
  _target_: truejepa.losses.pixels.ContactLoss
  delta: ${loss.reconstruction.delta}

tactile_false_contact_loss_weight: 0
tactile_false_contact:
  _target_: truejepa.losses.pixels.FalseContactLoss
  margin: 0.05

tactile_energy_match_loss_weight: 0
tactile_energy_match:
  _target_: truejepa.losses.pixels.EnergyMatchLoss
