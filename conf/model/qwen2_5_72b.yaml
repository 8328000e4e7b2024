defaults: [qwen2_5_7b, _self_]
name: qwen2_5_72b
path: Qwen/Qwen2.5-72B-Instruct
architecture:
  hidden_size: 8192
  intermediate_size: 29568
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
