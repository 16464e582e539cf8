# Track the peak pressure through an inhalation. process.lung may also be delay or family.
discount: 1.0
process: {name: ventilator, lung: balloon, episodes: 3000}
data:
  episode: episode
  time: step
  timing: observe_then_act
  observations: [pressure]
  context: [target]
  setpoints: {target: pressure}
  actions:
    valve: {low: 0, high: 100}
  reward: "-abs(target - pressure)"
  horizon: 34
