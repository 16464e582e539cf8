# GYMIC on all 46 features, logged at random. Needs the gymic extra and --process.path=CHECKOUT.
discount: 1.0
process: {name: gymic}
data:
  episode: episode
  time: step
  timing: observe_then_act
  observations:
    [albumin, anion_gap, bands, bicarbonate, bilirubin, bun, chloride, creatinine, diastolic_bp,
     glucose_chart, glucose_lab, heart_rate, haematocrit, haemoglobin, inr, lactate, mean_bp,
     paco2, platelets, potassium, pt, ptt, respiratory_rate, sodium, spo2, systolic_bp,
     temperature, wbc, male, ventilated, sofa, lods, sirs, qsofa, qsofa_1, qsofa_2, qsofa_3,
     elixhauser, blood_culture]
  context: [age, race_1, race_2, race_3, race_4, height, weight]
  actions: {fluid: categorical, vasopressor: categorical}
  reward: reward
  terminated: terminated
  propensity: propensity
