defaults: [neva_llama2_7b, _self_]
name: neva_llama2_70b
path: meta-llama/Llama-2-70b-chat-hf
architecture:
  text_config:
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
