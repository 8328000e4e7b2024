name: qwen3_5_35b_a3b
path: Qwen/Qwen3.5-35B-A3B
architecture:
  model_type: qwen3_5_moe
  tie_word_embeddings: false
  image_token_id: 248056
  video_token_id: 248057
  vision_start_token_id: 248053
  vision_end_token_id: 248054
  text_config:
    vocab_size: 248320
    hidden_size: 2048
    num_hidden_layers: 40
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    full_attention_interval: 4
    linear_conv_kernel_dim: 4
    linear_num_key_heads: 16
    linear_num_value_heads: 32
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
    num_experts: 256
    num_experts_per_tok: 8
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
    router_aux_loss_coef: 0.001
  vision_config:
    depth: 27
    hidden_size: 1152
    intermediate_size: 4304
    num_heads: 16
    patch_size: 16
    temporal_patch_size: 2
    spatial_merge_size: 2
    num_position_embeddings: 2304
    out_hidden_size: 2048
