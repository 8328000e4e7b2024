# Atlas A2 (910B).
device: npu
devices: ${if_set:${parallel.dp},null,8}  # a whole node, unless the layout names its own size
memory_gib: 64
peak_tflops: 354
