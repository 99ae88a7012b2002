_target_: truejepa.reporting.tracker.WandbTracker
save_dir: ${hydra:runtime.output_dir}
project: ${oc.env:WANDB_PROJECT,truejepa}
entity: null
group: ${sweep_name:}
# Seeds of one recipe share this, and the dashboard averages them.
recipe: ${recipe_name:}
name: seed=${oc.select:seed,any} ${.recipe}
job_type: ${hydra:job.config_name}
tags: []
offline: false
