# E4M3 for gradients too.
defaults: [hybrid, _self_]
format: e4m3
