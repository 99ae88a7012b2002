# @package _global_
# Three ViZDoom tasks in turn, each with four actions, of which two turn or step aside.
# It needs the extra `vizdoom`.
defaults:
  - /tasks/vizdoom@tasks
  - vision_action_full
  - override /study: [continual]
  - _self_

protocol:
  studies:
    continual:
      tasks: [defend_center, basic, defend_line]
      delays: []
