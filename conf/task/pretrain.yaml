_target_: training.tasks.Pretraining
attend_across_documents: true  # false: each document in a sequence sees only itself
