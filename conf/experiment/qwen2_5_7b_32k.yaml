# @package _global_
# Continued pretraining of Qwen2.5 7B at 32K tokens on 8 NPUs. Set data.path to a Megatron prefix, or to text.
defaults:
  - override /model: qwen2_5_7b
  - override /hardware: ascend
  - override /task: pretrain

model: {path: Qwen/Qwen2.5-7B}
parallel: {cp: 4}
data: {max_length: 32768}
train: {global_batch_size: 32, max_steps: 2000, recompute: selective}
optimizer: {lr: 1e-5, weight_decay: 0.1}
scheduler: {min_lr: 1e-6}
