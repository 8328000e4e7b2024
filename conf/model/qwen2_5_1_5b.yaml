defaults: [qwen2_5_7b, _self_]
name: qwen2_5_1_5b
path: Qwen/Qwen2.5-1.5B-Instruct
architecture:
  tie_word_embeddings: true
  vocab_size: 151936
  hidden_size: 1536
  intermediate_size: 8960
  num_hidden_layers: 28
  num_attention_heads: 12
  num_key_value_heads: 2
