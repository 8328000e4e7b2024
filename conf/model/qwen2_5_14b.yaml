defaults: [qwen2_5_7b, _self_]
name: qwen2_5_14b
path: Qwen/Qwen2.5-14B-Instruct
architecture:
  hidden_size: 5120
  intermediate_size: 13824
  num_hidden_layers: 48
  num_attention_heads: 40
  num_key_value_heads: 8
