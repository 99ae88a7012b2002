# @package _global_
# A ViT in the format of timm, such as model.encoder.name=timm/vit_small_patch16_224.dino.
defaults:
  - huggingface
  - _self_

model:
  encoder:
    kind: timm
