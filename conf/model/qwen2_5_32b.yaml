defaults: [qwen2_5_7b, _self_]
name: qwen2_5_32b
path: Qwen/Qwen2.5-32B-Instruct
architecture:
  hidden_size: 5120
  intermediate_size: 27648
  num_hidden_layers: 64
  num_attention_heads: 40
  num_key_value_heads: 8
