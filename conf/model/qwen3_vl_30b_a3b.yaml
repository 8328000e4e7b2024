defaults: [qwen3_vl_8b, _self_]
name: qwen3_vl_30b_a3b
path: Qwen/Qwen3-VL-30B-A3B-Instruct
architecture:
  model_type: qwen3_vl_moe
  text_config:
    hidden_size: 2048
    intermediate_size: 6144
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true
    router_aux_loss_coef: 0.001
  vision_config:
    out_hidden_size: 2048
