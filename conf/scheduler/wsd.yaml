defaults: [linear, _self_]
_target_: training.schedules.warmup_stable_decay
decay_ratio: 0.1
