defaults: [constant, _self_]
_target_: training.schedules.linear
min_lr: 0.0
