# It applies to a model with a decoder, on data with touch.
contact:
  _target_: truejepa.evaluation.contact.ContactEvaluator
  horizon: 8
  max_windows: 2048
