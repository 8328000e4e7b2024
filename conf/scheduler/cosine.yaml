defaults: [constant, _self_]
_target_: training.schedules.cosine
min_lr: 0.0
