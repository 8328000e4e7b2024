name: glm4_9b
path: zai-org/glm-4-9b-chat-hf
architecture:
  model_type: glm
  tie_word_embeddings: false
  vocab_size: 151552
  hidden_size: 4096
  intermediate_size: 13696
  num_hidden_layers: 40
  num_attention_heads: 32
  num_key_value_heads: 2
  head_dim: 128
  attention_bias: true
  max_position_embeddings: 131072
  rms_norm_eps: 1.5625e-7
  rope_theta: 10000
  partial_rotary_factor: 0.5
