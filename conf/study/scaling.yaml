# @package protocol.studies.scaling
_target_: truejepa.protocols.benchmark.scaling.Scaling
task: plain
widths: [16, 32, 64]
episodes: [64, 128, 256, 512]
# Trained as the others are, and then predicted by their fit.
left_out: {width: 128, episodes: 1024}
# Windows drawn for each transition. It sets the steps of each run.
epochs: 1
