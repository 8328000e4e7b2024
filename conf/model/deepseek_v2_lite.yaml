defaults: [deepseek_v2, _self_]
name: deepseek_v2_lite
path: deepseek-ai/DeepSeek-V2-Lite
architecture:
  hidden_size: 2048
  intermediate_size: 10944
  num_hidden_layers: 27
  num_attention_heads: 16
  num_key_value_heads: 16
  q_lora_rank: null
  n_routed_experts: 64
  moe_intermediate_size: 1408
  topk_method: greedy
  n_group: 1
  topk_group: 1
  routed_scaling_factor: 1.0
