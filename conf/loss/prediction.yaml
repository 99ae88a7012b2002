prediction_loss_weight: 1
prediction:
  _target_: truejepa.losses.prediction.PredictionLoss
  stop_gradient: false
