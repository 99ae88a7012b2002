# @package protocol.studies.context
_target_: truejepa.protocols.benchmark.context.Context
task: inertia
