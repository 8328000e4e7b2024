# Plain PyTorch that runs on every device.
defaults: [eager, _self_]
preset: portable
attn_implementation: sdpa
cross_entropy_loss_implementation: chunked
