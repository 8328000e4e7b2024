name: mistral_7b
path: mistralai/Mistral-7B-Instruct-v0.3
architecture:
  model_type: mistral
  tie_word_embeddings: false
  vocab_size: 32768
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 32768
  rms_norm_eps: 1e-5
  rope_theta: 1000000
  sliding_window: null
