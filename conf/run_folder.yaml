# @package _global_
# Lets a sweep continue in its hydra.sweep.dir after the code has changed, keeping the trained weights.
allow_code_change: false

hydra:
  # Microseconds keep apart jobs that start together.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  # Hydra would write its copy of the config before a run can refuse a directory that belongs to another.
  output_subdir: null
  callbacks:
    run_folder:
      _target_: truejepa.cli.hydra_app.RunFolder
  job:
    name: truejepa
  job_logging:
    handlers:
      file:
        delay: true
