# @package _global_
# The full protocol, scored on outside envs too. It needs the extras `gymnasium` and `vizdoom`.
defaults:
  - /tasks/gymnasium@tasks
  - /tasks/vizdoom@tasks
  - vision_action_full
  - _self_

protocol:
  studies:
    score:
      tasks: [clutter, wall, inertia, minigrid, cartpole, pendulum, basic, defend_center, defend_line, health_gathering]
