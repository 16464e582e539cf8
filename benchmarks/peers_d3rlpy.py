"""Run by peers.py in d3rlpy's own environment: fit to logs.npz, and save the greedy policies."""

import sys

import d3rlpy
import numpy as np

seed, updates, n_actions = map(int, sys.argv[1:])
d3rlpy.seed(seed)
logs = {name: values.astype(np.float32) for name, values in np.load("logs.npz").items()}
logs["actions"] = logs["actions"].astype(int)
dataset = d3rlpy.dataset.MDPDataset(
    **logs, action_space=d3rlpy.ActionSpace.DISCRETE, action_size=n_actions
)
shared = {"learning_rate": 3e-4, "batch_size": 128}
algorithms = {
    "cql": (d3rlpy.algos.DiscreteCQLConfig(target_update_interval=250, **shared), updates),
    "bc": (d3rlpy.algos.DiscreteBCConfig(**shared), updates // 2),
}
for name, (config, steps) in algorithms.items():
    algorithm = config.create()
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    algorithm.fit(dataset, steps, steps, **quiet)
    algorithm.save_policy(f"{name}.pt")
