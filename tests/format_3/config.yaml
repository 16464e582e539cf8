discount: 0.99
seed: 0
data:
  time: t
  timing: observe_then_act
  observations:
  - level
  context: []
  exogenous:
  - inflow
  setpoints: {}
  categorical: []
  actions:
    valve:
      low: -3.0
      high: 3.0
  allowed: {}
  reward: -(next_level - 1) * (next_level - 1)
  horizon: 4
  gap: 1.75
  allow_leaks: []
  missing: []
constraints:
  high:
    cost: next_level > 1.5
    limit: 1.0
    margin: 3.0
rules:
  slow:
    action: valve
    max_change: 0.4
guard:
  kind: density
  false_alarms: 0.002
  neighbours: 5
  degree: 2
model:
  class_path: worldmodel.continuous.training.FitModel
  width: 8
  members: 2
  batch_rows: 256
  learning_rate: 0.005
  weight_decay: 0.05
  trainer:
    max_epochs: 2
controller:
  class_path: controllers.continuous.backprop.Backprop
  base: practice
  width: 8
  rollouts: 24
  rollout_length: 48
  pessimism: 0.5
  learning_rate: 0.003
  trainer:
    max_epochs: 2
finetune:
  class_path: controllers.continuous.finetune.FineTune
  decision_weight: 0.3
  likelihood_weight: 1.0
  learning_rate: 0.001
  batch_rows: 256
  trainer:
    max_epochs: 1
evaluate:
  resamples: 2000
  folds: 2
  impute_annotations: false
  trust_annotations: false
  show_rows: false
provenance:
  data_hash: 
    4159e3f7e6aeb93f6e3f12483a37b6ab0aa0ca66d13c99383767ea72d7d653c8+8bea8173b8b11a3fef00d8fd9be2b1f3f436888798a1949d29a1b56e96c48a58
  worldmodel: 0.5.0
  torch: 2.13.0+cpu
  lightning: 2.6.6
  polars: 2.2.0
