discount: 1.0
seed: 0
data:
  episode: stay
  time: hour
  timing: observe_then_act
  observations:
  - culture
  - level
  context:
  - age
  exogenous: []
  categorical: []
  actions:
    drug: categorical
  allowed: {}
  reward: case when drug = 'rest' then 0 else -0.1 end
  outcome: cured
constraints:
  drugs:
    cost: drug <> 'rest'
    limit: 1.5
    margin: 3.0
rules:
  young:
    forbid: age < 30 and drug = 'red'
guard:
  kind: density
  false_alarms: 0.002
  neighbours: 5
  degree: 2
model:
  class_path: worldmodel.dynamics.training.FitModel
  width: 8
  memory: 4
  prototypes: 6
  batch_rows: 1024
  learning_rate: 0.004
  weight_decay: 0.1
  outcome_weight: 4.0
  core: gru
  init_scale: 0.1
  members: 2
  trainer:
    max_epochs: 12
controller:
  class_path: controllers.ddqn.DoubleDQN
  width: 8
  population: 512
  batch_size: 1024
  rollout_length: 10.0
  caution: 1.0
  learning_rate: 0.003
  pessimism: 0.25
  priority: 0.6
  trainer:
    max_epochs: 8
finetune:
  class_path: controllers.finetune.FineTune
  decision_weight: 1.0
  likelihood_weight: 1.0
  learning_rate: 5e-05
  batch_rows: 1024
  objective: dr
  ess_penalty: 1.0
  gradient: backup
  steps: 3
  damping: 1.0
  refit: true
  trainer:
    max_epochs: 4
evaluate:
  resamples: 2000
  folds: 2
  impute_annotations: false
  trust_annotations: false
provenance:
  data_hash: 
    3f1bc367bd5fc48e04d011419c71dbcafab216af7265a8b0a5787907ed5a545b+16fc5f6fc1f666cfa410adc0cc9e22edd2b5d1debcdc2cd00f818eecc5f82739
  worldmodel: 0.4.0
  torch: 2.13.0+cpu
  lightning: 2.6.6
  polars: 2.2.0
