_target_: truejepa.cli.sweeps.local.LocalLauncher
# Jobs at a time. They share out the cores and GPUs.
parallel: 1
