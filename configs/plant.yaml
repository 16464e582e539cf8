# A stirred-tank reactor's history: one series, logged under PI control with operator moves.
discount: 1.0
process: {name: plant}
data:
  time: step
  timing: observe_then_act
  observations: [product, temperature]
  exogenous: [feed_temperature]
  actions:
    steam: {low: 0, high: 100}
  reward: "next_product / 5.1 - 0.0005 * steam"
  horizon: 100
constraints:
  too_hot: {cost: "next_temperature > 121", limit: 0}
