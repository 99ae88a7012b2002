# It applies to a model with a decoder, on data with touch.
lpips:
  _target_: truejepa.evaluation.perceptual.PerceptualEvaluator
  horizon: ${oc.select:evaluator.contact.horizon,8}
  # 0 turns it off, and then nothing is downloaded.
  max_windows: 128
  # A directory with model.safetensors of timm/vgg16.tv_in1k. Without one, it comes from Hugging Face.
  weights: null
