# @package protocol.studies.score
_target_: truejepa.protocols.benchmark.score.Score
tasks: [clutter, wall, inertia]
# The weight of the 3D suite. The other suite has the rest.
alpha: 0.5
