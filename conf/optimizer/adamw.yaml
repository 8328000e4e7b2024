_target_: training.optimizer.adamw
# By the job: SFT, SFT with an adapter, DPO or GRPO, and those with an adapter.
# The last is for the demo, which starts from random weights.
lr: ${if_set:${model.path},${tuning_lr:2e-5,2e-4,1e-6,1e-5},2e-3}
betas: [0.9, 0.95]
eps: 1e-8
weight_decay: 0.0
