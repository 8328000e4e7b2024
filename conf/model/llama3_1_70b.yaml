defaults: [llama3_1_8b, _self_]
name: llama3_1_70b
path: meta-llama/Llama-3.1-70B-Instruct
architecture:
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
