defaults: [qwen3_8b, _self_]
name: qwen3_1_7b
path: Qwen/Qwen3-1.7B
architecture:
  tie_word_embeddings: true
  hidden_size: 2048
  intermediate_size: 6144
  num_hidden_layers: 28
  num_attention_heads: 16
