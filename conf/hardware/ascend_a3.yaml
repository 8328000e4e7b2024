# Atlas A3 (910C). Each card shows as two devices, each with an A2's memory and, by convention, its peak.
defaults: [ascend, _self_]
devices: ${if_set:${parallel.dp},null,16}
