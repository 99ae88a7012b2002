max_steps: 3000
accelerator: auto
strategy: auto
devices: 1
num_nodes: 1
precision: auto
compile: auto
cuda_graph: auto
gradient_clip_val: null
# Steps from one validation, and one checkpoint, to the next.
val_check_interval: 250
log_every_n_steps: 25
