defaults: [qwen2_5_7b, _self_]
name: qwen2_5_0_5b
path: Qwen/Qwen2.5-0.5B-Instruct
architecture:
  tie_word_embeddings: true
  vocab_size: 151936
  head_dim: 64
  hidden_size: 896
  intermediate_size: 4864
  num_hidden_layers: 24
  num_attention_heads: 14
  num_key_value_heads: 2
