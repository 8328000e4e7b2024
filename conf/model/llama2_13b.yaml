defaults: [llama2_7b, _self_]
name: llama2_13b
path: meta-llama/Llama-2-13b-chat-hf
architecture:
  hidden_size: 5120
  intermediate_size: 13824
  num_hidden_layers: 40
  num_attention_heads: 40
  num_key_value_heads: 40
