# @package _global_
# A ViT in the format of transformers. Set model.latent_dim to its width.
defaults:
  - override /model/predictor: transformer

model:
  encoder:
    kind: huggingface
    # A repository on the Hugging Face Hub, and a branch, tag or commit of it. Default: main.
    name: null
    revision: null
    # A local copy of the model, which takes precedence over name.
    directory: null
    # False fine-tunes it.
    frozen: true
    # Frames are resized to this square. Default: their longest side, rounded up to a multiple of the patch size.
    image_size: null
