# With no max_position_embeddings, it has ALiBi in place of rotary positions.
name: baichuan2_13b
path: baichuan-inc/Baichuan2-13B-Chat
architecture:
  model_type: baichuan
  tie_word_embeddings: false
  vocab_size: 125696
  hidden_size: 5120
  intermediate_size: 13696
  num_hidden_layers: 40
  num_attention_heads: 40
  num_key_value_heads: 40
  model_max_length: 4096
  rms_norm_eps: 1e-6
