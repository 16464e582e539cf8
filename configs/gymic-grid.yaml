# GYMIC as Bhoj et al. see it: SOFA and lactate on an 18 x 18 grid. Needs --process.path=CHECKOUT.
discount: 1.0
process: {name: gymic}
data:
  episode: episode
  time: step
  timing: observe_then_act
  observations: [sofa_bin, lactate_bin]
  actions: {fluid: categorical, vasopressor: categorical}
  reward: reward
  terminated: terminated
  propensity: propensity
