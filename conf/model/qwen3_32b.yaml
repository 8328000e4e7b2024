defaults: [qwen3_8b, _self_]
name: qwen3_32b
path: Qwen/Qwen3-32B
architecture:
  hidden_size: 5120
  intermediate_size: 25600
  num_hidden_layers: 64
  num_attention_heads: 64
