defaults: [neva_llama2_7b, _self_]
name: neva_llama2_13b
path: meta-llama/Llama-2-13b-chat-hf
architecture:
  text_config:
    hidden_size: 5120
    intermediate_size: 13824
    num_hidden_layers: 40
    num_attention_heads: 40
    num_key_value_heads: 40
