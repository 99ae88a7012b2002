# Needs the extra `vizdoom`. A best score is about the most that the rules allow; defend_line has no such bound.
defaults:
  - /head@defend_center.recipe: reward
  - /head@defend_line.recipe: reward
  - /head@basic.recipe: reward
  - /head@health_gathering.recipe: reward
  - _self_

defend_center: &doom
  source: gym://VizdoomDefendCenter-v1?n_episodes=300&env.frame_skip=4&env.screen_resolution=RES_160X120
  random_score: 0.1
  best_score: 25
  suite: 3d
  recipe:
    data: {batch_size: 32, window: {far_gap: 0}}
    model: {camera_stem: 24}
    loss: {sigreg_loss_weight: 1e-3, inverse_dynamics_loss_weight: 1, reward_loss_weight: 3}
    planner: {samples: 32, iterations: 2, elites: 4}
    trainer: {max_steps: 1500}

defend_line:
  <<: *doom
  source: gym://VizdoomDefendLine-v1?n_episodes=200&env.frame_skip=4&env.screen_resolution=RES_160X120
  random_score: 7.8
  best_score: 30

# Scaled to the others' rewards, since in a sequence one head learns them all.
basic:
  <<: *doom
  source: gym://VizdoomBasic-v1?n_episodes=1000&reward_scale=0.01&env.frame_skip=4&env.screen_resolution=RES_160X120
  random_score: -1.6
  best_score: 1

health_gathering:
  <<: *doom
  source: gym://VizdoomHealthGathering-v1?n_episodes=200&reward_scale=0.01&env.frame_skip=4&env.screen_resolution=RES_160X120
  random_score: 3.8
  best_score: 21
