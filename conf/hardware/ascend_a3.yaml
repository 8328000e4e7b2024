# Atlas A3 (910C). Each card shows as two devices, each with an A2's memory and, by convention, its peak.
defaults: [ascend, _self_]
node_devices: 16
