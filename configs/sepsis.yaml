# The Oberst and Sontag toy simulator, logged by a clinician who ignores diabetes.
discount: 1.0
process: {name: sepsis, random: 0.2}
data:
  episode: episode
  time: step
  timing: observe_then_act
  observations:
    [heart_rate, blood_pressure, oxygen, glucose, on_antibiotics, on_vasopressor, on_ventilation]
  actions: {antibiotics: categorical, ventilation: categorical, vasopressor: categorical}
  reward: reward
  terminated: terminated
  horizon: 20
  propensity: propensity
