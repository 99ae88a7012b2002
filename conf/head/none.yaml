# @package _global_
# The planner steers by the latent distance to a goal image.
