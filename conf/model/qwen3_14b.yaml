defaults: [qwen3_8b, _self_]
name: qwen3_14b
path: Qwen/Qwen3-14B
architecture:
  hidden_size: 5120
  intermediate_size: 17408
  num_hidden_layers: 40
  num_attention_heads: 40
