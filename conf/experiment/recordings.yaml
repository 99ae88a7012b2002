# @package _global_
# For imported recordings. `${if_camera_actions:A,B}` selects one of two recipes by what data.source holds:
# A: cameras and actions, without touch. Keypoints give the objects' poses, and need Muon at a high rate.
# B: all other data, which is often a few nearly static clips. A low rate prevents overfitting, and without
#    actions SIGReg alone must prevent collapse.
defaults:
  - /loss: keypoints
  - override /model/decoder: painter

data:
  batch_size: ${if_camera_actions:16,32}
  window:
    horizon: ${if_camera_actions:4,8}
    targets: 1
  split:
    stratify: true
  balance_groups: true

model:
  depth: ${if_camera_actions:1,4}
  keypoints: ${if_camera_actions:16,0}
  num_frames: ${if_camera_actions:1,6}
  tubelet: ${.num_frames}
  subtract_reference: true
  # Keypoints need the mean image subtracted, which white balance replaces.
  white_balance: ${if_camera_actions:false,true}

loss:
  # Higher weights spread the latents more, but fold the state where it is known.
  sigreg_loss_weight: ${if_camera_actions:0.001,0.02}
  inverse_dynamics_loss_weight: ${if_camera_actions:1,3}
  inverse_dynamics:
    optional: true

optimizer:
  lr: ${if_camera_actions:5e-3,1e-4}
  muon_lr: ${if_camera_actions:0.02,0}
  warmup: ${if_camera_actions:0.05,0.1}

trainer:
  max_steps: ${if_camera_actions:4500,800}
  val_check_interval: ${if_camera_actions:500,100}
