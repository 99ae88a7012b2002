# @package protocol.studies.navigation
_target_: truejepa.protocols.benchmark.navigation.Navigation
task: wall
