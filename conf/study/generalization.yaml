# @package protocol.studies.generalization
_target_: truejepa.protocols.benchmark.generalization.Generalization
task: clutter
# Keys of the env's URI: three looks, then three dynamics.
variations: [hue=10, sigma=0.11, distractors=16, turn=45, turn=75, step_scale=0.3]
