name: llama3_1_8b
path: meta-llama/Llama-3.1-8B-Instruct
architecture:
  model_type: llama
  tie_word_embeddings: false
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 131072
  rms_norm_eps: 1e-5
  rope_theta: 500000
  rope_scaling:
    rope_type: llama3
    factor: 8.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_max_position_embeddings: 8192
