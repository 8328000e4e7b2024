name: llama2_7b
path: meta-llama/Llama-2-7b-chat-hf
architecture:
  model_type: llama
  tie_word_embeddings: false
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  max_position_embeddings: 4096
  rms_norm_eps: 1e-5
  rope_theta: 10000
