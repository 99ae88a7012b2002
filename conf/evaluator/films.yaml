# It applies to a model with a decoder.
films:
  _target_: truejepa.evaluation.films.FilmEvaluator
  episodes: 2
  seconds: 40
  horizon: ${oc.select:evaluator.contact.horizon,8}
