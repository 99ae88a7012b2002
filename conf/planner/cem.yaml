_target_: truejepa.planning.planners.CEM
horizon: 4
samples: 64
iterations: 3
initial_std: 0.7
elites: 8
