# It applies to a model with keypoints. The weight is large so that this term decides where they lie.
keypoints_loss_weight: 10
keypoints:
  _target_: truejepa.losses.keypoints.KeypointLoss
  equivariance_weight: 0.5
