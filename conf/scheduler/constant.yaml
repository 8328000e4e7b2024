_target_: training.schedules.constant
warmup_ratio: 0.03
