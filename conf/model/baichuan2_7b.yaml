name: baichuan2_7b
path: baichuan-inc/Baichuan2-7B-Chat
architecture:
  model_type: baichuan
  tie_word_embeddings: false
  vocab_size: 125696
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  max_position_embeddings: 4096
  rms_norm_eps: 1e-6
