# @package protocol.studies.continual
_target_: truejepa.protocols.benchmark.continual.Continual
tasks: [turn_0, turn_90, turn_180, turn_270]
# The share of each earlier task's episodes that replay keeps.
kept: 0.1
# Steps of later training after which the first task is played again, as it is after each task.
delays: [4, 8, 16, 24, 32, 48, 64, 128]
