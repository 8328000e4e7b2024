name: qwen3_5_27b
path: Qwen/Qwen3.5-27B
architecture:
  model_type: qwen3_5
  tie_word_embeddings: false
  image_token_id: 248056
  video_token_id: 248057
  vision_start_token_id: 248053
  vision_end_token_id: 248054
  text_config:
    vocab_size: 248320
    hidden_size: 5120
    intermediate_size: 17408
    num_hidden_layers: 64
    num_attention_heads: 24
    num_key_value_heads: 4
    head_dim: 256
    full_attention_interval: 4
    linear_conv_kernel_dim: 4
    linear_num_key_heads: 16
    linear_num_value_heads: 48
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    max_position_embeddings: 262144
    rms_norm_eps: 1e-6
    rope_parameters:
      rope_type: default
      rope_theta: 10000000
      partial_rotary_factor: 0.25
      mrope_interleaved: true
      mrope_section: [11, 11, 10]
  vision_config:
    depth: 27
    hidden_size: 1152
    intermediate_size: 4304
    num_heads: 16
    patch_size: 16
    temporal_patch_size: 2
    spatial_merge_size: 2
    num_position_embeddings: 2304
    out_hidden_size: 5120
