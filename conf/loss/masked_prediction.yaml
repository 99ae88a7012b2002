masked_prediction_loss_weight: 0
masked_prediction:
  _target_: truejepa.losses.masked_prediction.MaskedPredictionLoss
  mask_fraction: 0.6
  depth: 2
