name: qwen2_5_7b
path: Qwen/Qwen2.5-7B-Instruct
architecture:
  model_type: qwen2
  tie_word_embeddings: false
  vocab_size: 152064
  hidden_size: 3584
  intermediate_size: 18944
  num_hidden_layers: 28
  num_attention_heads: 28
  num_key_value_heads: 4
  head_dim: 128
  max_position_embeddings: 32768
  rms_norm_eps: 1e-6
  rope_theta: 1000000
