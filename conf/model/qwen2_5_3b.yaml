defaults: [qwen2_5_7b, _self_]
name: qwen2_5_3b
path: Qwen/Qwen2.5-3B-Instruct
architecture:
  tie_word_embeddings: true
  vocab_size: 151936
  hidden_size: 2048
  intermediate_size: 11008
  num_hidden_layers: 36
  num_attention_heads: 16
  num_key_value_heads: 2
