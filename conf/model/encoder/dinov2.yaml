# @package _global_
# As in DINO-WM: the frozen patch tokens of DINOv2 are the latents, and only the predictor trains.
defaults:
  - huggingface
  - _self_

model:
  latent_dim: 384
  num_heads: 6
  encoder:
    name: facebook/dinov2-small
