# @package _global_
# The encoder that is being trained also gives the targets.
target: null
