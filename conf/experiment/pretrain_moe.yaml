# @package _global_
# DeepSeek-V2-Lite from scratch on 8 NPUs. Set data.path to a Megatron prefix, or to text.
defaults:
  - override /model: deepseek_v2_lite
  - override /hardware: ascend
  - override /task: pretrain

parallel: {ep: 8}
model: {pretrained: false, config: {output_router_logits: true}}
data: {max_length: 4096}
train: {global_batch_size: 64, max_steps: 10000, recompute: selective}
optimizer: {lr: 3e-4, weight_decay: 0.1}
scheduler: {min_lr: 3e-5, warmup_ratio: 0.01}
