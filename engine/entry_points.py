"""Every module and function that another process starts by its name, which keeps torch out of the caller.

These names come from this file only, never from a stored or user-supplied one.
"""

TRAINING_JOB_MODULE = "engine.experiments.train.job"
SWEEP_WORKER_MODULE = "engine.sweeps.worker"

TRAIN_TASK = "engine.experiments.tasks:run_train_task"
EVAL_TASK = "engine.experiments.tasks:run_eval_task"
ADAPT_ENV_TASK = "engine.experiments.tasks:run_env_adapt_task"
PROBE_TASK = "engine.experiments.tasks:run_probe_task"
