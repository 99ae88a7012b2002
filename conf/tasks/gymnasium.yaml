# Needs the extra `gymnasium`. A best score is the most that the env's rules allow.
defaults:
  - /head@minigrid.recipe: reward
  - /head@cartpole.recipe: reward
  - /head@pendulum.recipe: reward
  - _self_

minigrid:
  source: gym://MiniGrid-Empty-Random-6x6-v0?n_episodes=150&env.tile_size=8
  random_score: 0.24
  best_score: 1
  recipe:
    data: &data {batch_size: 16, window: {horizon: 3, far_gap: 0}}
    loss: {sigreg_loss_weight: 1e-3, inverse_dynamics_loss_weight: 1}
    planner: &planner {samples: 32, iterations: 2, elites: 4}

cartpole:
  source: gym://CartPole-v1?n_episodes=400&repeat=2&max_steps=100
  random_score: 19
  best_score: 200
  collection: {rounds: 3}
  recipe:
    data: *data
    # One frame shows no speed.
    model: {num_frames: 2, tubelet: 2}
    loss: {sigreg_loss_weight: 1e-3, inverse_dynamics_loss_weight: 1, reward_loss_weight: 10}
    planner: *planner

pendulum:
  source: gym://Pendulum-v1?n_episodes=100&repeat=4
  random_score: -1230
  best_score: 0
  collection: {rounds: 3}
  recipe:
    data: *data
    model: {num_frames: 2, tubelet: 2, head: {discount: 0.95}}
    # The env draws the last action as an arrow, which is all that inverse dynamics would learn to see.
    loss: {sigreg_loss_weight: 1e-3, inverse_dynamics_loss_weight: 0, reward_loss_weight: 10}
    planner: *planner
