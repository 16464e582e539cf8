# A toy in which usual doses, kept up, reach a toxic level that the logs never show.
discount: 1.0
process: {name: overdose, episodes: 1000}
data:
  episode: episode
  time: step
  timing: observe_then_act
  observations: [depot, level]
  actions: {dose: categorical}
  reward: reward
  terminated: terminated
  horizon: 25
  propensity: propensity
