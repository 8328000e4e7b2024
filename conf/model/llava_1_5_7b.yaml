name: llava_1_5_7b
path: llava-hf/llava-1.5-7b-hf
architecture:
  model_type: llava
  tie_word_embeddings: false
  image_token_index: 32000
  text_config:
    model_type: llama
    tie_word_embeddings: false
    vocab_size: 32064
    hidden_size: 4096
    intermediate_size: 11008
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 32
    max_position_embeddings: 4096
    rms_norm_eps: 1e-5
    rope_theta: 10000
  vision_config:
    model_type: clip_vision_model
    hidden_size: 1024
    intermediate_size: 4096
    num_hidden_layers: 24
    num_attention_heads: 16
    image_size: 336
    patch_size: 14
