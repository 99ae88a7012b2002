_target_: truejepa.protocols.online.Online
# Of collection. trainer.max_steps is shared out evenly before, between and after them.
rounds: 4
# Played by the agent in each round. Half of each batch then comes from such episodes.
episodes: 20
# The share of its actions that are random.
exploration: 0.2
