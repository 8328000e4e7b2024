# A tiny Qwen3-VL with random weights. Setting model.path replaces all of it.
name: demo
architecture:
  model_type: qwen3_vl
  tie_word_embeddings: false
  text_config:
    vocab_size: 384
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 16
    initializer_range: 0.05
    rope_theta: 10000
    rope_scaling: {rope_type: default, mrope_interleaved: true, mrope_section: [4, 2, 2]}
  vision_config:
    depth: 2
    hidden_size: 64
    intermediate_size: 128
    num_heads: 4
    patch_size: 16
    temporal_patch_size: 2
    spatial_merge_size: 2
    num_position_embeddings: 16
    out_hidden_size: 64
    deepstack_visual_indexes: [0]
