_target_: truejepa.protocols.benchmark.run.VisionAction
# So many, from the run's seed on. The protocol asks for 5 seeds and 100 episodes.
seeds: 5
episodes: 100
# Draws the episodes, which are the same for every agent. Tune under another.
episode_seed: 0
# Filled by the config group `study`.
studies: {}
