# @package _global_
# Qwen3 8B from scratch on 8 NPUs. Set data.path to a Megatron prefix, or to text.
defaults:
  - override /model: qwen3_8b
  - override /hardware: ascend
  - override /task: pretrain

model: {pretrained: false}
data: {max_length: 4096}
train: {global_batch_size: 64, max_steps: 10000, recompute: selective}
optimizer: {lr: 3e-4, weight_decay: 0.1}
scheduler: {min_lr: 3e-5, warmup_ratio: 0.01}
