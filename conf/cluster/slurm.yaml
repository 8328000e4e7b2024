_target_: launchers.slurm.SlurmLauncher
nodes: null  # null: as many as the layout needs
partition: null
account: null
time_limit: null  # minutes, or Slurm's own form such as 2-12:00:00; null: the partition's
save_seconds: null  # how long before the limit the job saves and requeues; null: 300, or a quarter of a short limit
gres: auto  # npu:N or gpu:N from the hardware; or the site's own text; null: none
cpus_per_task: null  # null: 8 beside an accelerator, and Slurm's default on a CPU
setup: []  # shell lines that run first, such as sourcing CANN's set_env.sh
options: {}  # any further sbatch option, as in cluster.options.qos=high
wait: false  # true: follow the job's log, and exit as the job did
