defaults: [qwen3_8b, _self_]
name: qwen3_4b
path: Qwen/Qwen3-4B
architecture:
  tie_word_embeddings: true
  hidden_size: 2560
  intermediate_size: 9728
  num_hidden_layers: 36
  num_attention_heads: 32
