_target_: training.tasks.SupervisedFineTuning
