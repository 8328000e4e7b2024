# torch_npu's kernels, as VeOmni recommends them.
defaults: [eager, _self_]
preset: npu
attn_implementation: flash_attention_2
moe_implementation: fused_npu
cross_entropy_loss_implementation: npu
rms_norm_implementation: npu
rotary_pos_emb_implementation: npu
