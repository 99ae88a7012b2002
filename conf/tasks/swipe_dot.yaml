# A task's recipe is merged into the run's config. Its scores are the returns that count as 0 and as 1.
defaults:
  - /head@wall.recipe: distance
  - _self_

clutter:
  source: synthetic-dynamic://swipe-dot?n_episodes=1024&distractors=3
  random_score: 0.09
  best_score: 1

wall:
  source: synthetic-dynamic://swipe-dot?n_episodes=1024&wall=true
  random_score: 0
  best_score: 1
  recipe:
    data: {batch_size: 48, window: {far_gap: 0}}
    # With half of these the door's edge is blurred, and the agent pushes at the wall beside it.
    trainer: {max_steps: 2000}

inertia:
  source: synthetic-dynamic://swipe-dot?n_episodes=512&inertia=0.8&step_scale=0.06
  random_score: 0.03
  best_score: 1
  recipe:
    model: {predictor: {history: 4}}
    data: {batch_size: 16, window: {far_gap: 0}}
    loss: {sigreg_loss_weight: 1e-5, prediction_loss_weight: 3}

plain:
  source: synthetic-dynamic://swipe-dot?n_episodes=1400
  random_score: 0.09
  best_score: 1
  recipe:
    data: {window: {far_gap: 0}}

# A sequence. Only a shade of colour tells which way the actions are turned.
turn_0: &stage
  source: synthetic-dynamic://swipe-dot?n_episodes=256
  random_score: 0.09
  best_score: 1
  recipe:
    data: {window: {far_gap: 0}}
    trainer: {max_steps: 384}
turn_90:
  <<: *stage
  source: synthetic-dynamic://swipe-dot?n_episodes=256&seed=1&hue=5&turn=90
turn_180:
  <<: *stage
  source: synthetic-dynamic://swipe-dot?n_episodes=256&seed=2&hue=10&turn=180
turn_270:
  <<: *stage
  source: synthetic-dynamic://swipe-dot?n_episodes=256&seed=3&hue=15&turn=270
