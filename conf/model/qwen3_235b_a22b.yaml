defaults: [qwen3_30b_a3b, _self_]
name: qwen3_235b_a22b
path: Qwen/Qwen3-235B-A22B
architecture:
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 94
  num_attention_heads: 64
  moe_intermediate_size: 1536
