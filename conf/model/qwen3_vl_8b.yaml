name: qwen3_vl_8b
path: Qwen/Qwen3-VL-8B-Instruct
architecture:
  model_type: qwen3_vl
  tie_word_embeddings: false
  image_token_id: 151655
  video_token_id: 151656
  vision_start_token_id: 151652
  vision_end_token_id: 151653
  text_config:
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 262144
    rms_norm_eps: 1e-6
    rope_theta: 5000000
    rope_scaling: {rope_type: default, mrope_interleaved: true, mrope_section: [24, 20, 20]}
  vision_config:
    depth: 27
    hidden_size: 1152
    intermediate_size: 4304
    num_heads: 16
    patch_size: 16
    temporal_patch_size: 2
    spatial_merge_size: 2
    num_position_embeddings: 2304
    out_hidden_size: 4096
    deepstack_visual_indexes: [8, 16, 24]
