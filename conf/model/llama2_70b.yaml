defaults: [llama2_7b, _self_]
name: llama2_70b
path: meta-llama/Llama-2-70b-chat-hf
architecture:
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
