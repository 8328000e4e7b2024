# Plain PyTorch that runs on every device.
defaults: [eager, _self_]
preset: portable
attn_implementation: sdpa
cross_entropy_loss_implementation: chunked
rms_norm_implementation: lean
rotary_pos_emb_implementation: lean
swiglu_mlp_implementation: lean
