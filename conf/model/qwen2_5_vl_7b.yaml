name: qwen2_5_vl_7b
path: Qwen/Qwen2.5-VL-7B-Instruct
architecture:
  model_type: qwen2_5_vl
  tie_word_embeddings: false
  image_token_id: 151655
  video_token_id: 151656
  vision_start_token_id: 151652
  vision_end_token_id: 151653
  vocab_size: 152064
  hidden_size: 3584
  intermediate_size: 18944
  num_hidden_layers: 28
  num_attention_heads: 28
  num_key_value_heads: 4
  max_position_embeddings: 128000
  rms_norm_eps: 1e-6
  rope_theta: 1000000
  rope_scaling:
    type: mrope
    mrope_section: [16, 24, 24]
  vision_config:
    depth: 32
    hidden_size: 1280
    intermediate_size: 3420
    out_hidden_size: 3584
    window_size: 112
    fullatt_block_indexes: [7, 15, 23, 31]
    num_heads: 16
    patch_size: 14
    temporal_patch_size: 2
    spatial_merge_size: 2
