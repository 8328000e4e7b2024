name: llama3_8b
path: meta-llama/Meta-Llama-3-8B-Instruct
architecture:
  model_type: llama
  tie_word_embeddings: false
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 8192
  rms_norm_eps: 1e-5
  rope_theta: 500000
