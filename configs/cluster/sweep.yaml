# wandb sweep configs/cluster/sweep.yaml, then `wandb agent` on each machine.
# It needs the classifier of `python train.py fit --config classifier`.
program: train.py
command: ["${env}", "${interpreter}", "${program}", fit, --config, shallow, --logger, wandb, "${args}"]
method: bayes
run_cap: 20
metric: {name: val/agree/auroc, goal: maximize}
parameters:
  model.lr: {distribution: log_uniform_values, min: 0.001, max: 0.1}
  model.width: {values: [64, 128, 256]}
