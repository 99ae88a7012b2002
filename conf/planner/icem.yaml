defaults: [cem, _self_]

_target_: truejepa.planning.planners.ICEM
noise_exponent: 2
kept_elites: 3
momentum: 0.1
