# Delayed scaling, with E4M3 in the forward pass and E5M2 for gradients.
format: hybrid
margin: 0  # the scale is divided by 2 to this power
interval: 1  # steps between updates of the scales
amax_history_len: 1024
amax_compute_algo: max  # or most_recent
