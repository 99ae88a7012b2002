_target_: truejepa.planning.planners.MPPI
horizon: 4
samples: 64
iterations: 3
initial_std: 0.7
# Faster rollouts where the processor has it, and too coarse for latents that barely vary.
bfloat16: false
# On a GPU, replays each call as one CUDA graph.
cuda_graph: true
temperature: 0.1
