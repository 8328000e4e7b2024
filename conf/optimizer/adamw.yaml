_target_: training.optimizer.adamw
# A fine-tuning rate, unless the model is the demo, which starts from random weights.
lr: ${if_set:${model.path},2e-5,2e-3}
betas: [0.9, 0.95]
eps: 1e-8
weight_decay: 0.0
