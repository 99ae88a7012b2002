# It takes every setting of submitit_slurm, such as partition, account, mem_gb and cpus_per_task.
defaults: [submitit_slurm, _self_]

_target_: truejepa.cli.sweeps.slurm.SlurmLauncher
tasks_per_node: ${trainer.devices}
nodes: ${trainer.num_nodes}
timeout_min: 240
# A job saves this many seconds before its time limit, and goes back into the queue this many times.
signal_delay_s: 120
max_num_timeout: 30
