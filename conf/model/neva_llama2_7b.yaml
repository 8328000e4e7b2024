# Llama-2 or Vicuna at path and CLIP at vision_path, joined by a new projector that alone trains.
name: neva_llama2_7b
path: meta-llama/Llama-2-7b-chat-hf
vision_path: openai/clip-vit-large-patch14-336
freeze: [vision, language]
architecture:
  text_config:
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
  vision_config:
    model_type: clip_vision_model
    hidden_size: 1024
    intermediate_size: 4096
    num_hidden_layers: 24
    num_attention_heads: 16
    image_size: 336
    patch_size: 14
