# @package protocol.studies.blackout
_target_: truejepa.protocols.benchmark.memory.Blackout
task: plain
steps: [1, 2, 4, 8, 16, 32, 64]
