# @package protocol.studies.sparsity
_target_: truejepa.protocols.benchmark.sparsity.Sparsity
task: clutter
# A GELU output within this of 0 counts as off.
threshold: 0.01
