defaults: [lora, _self_]
quantise: true  # the decoder's frozen weights are held in NF4
