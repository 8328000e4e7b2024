# Stock transformers code throughout: the reference for every other choice.
preset: eager
attn_implementation: eager
moe_implementation: eager
cross_entropy_loss_implementation: eager
rms_norm_implementation: eager
rotary_pos_emb_implementation: eager
swiglu_mlp_implementation: eager
load_balancing_loss_implementation: eager
rms_norm_gated_implementation: eager
causal_conv1d_implementation: eager
chunk_gated_delta_rule_implementation: eager
