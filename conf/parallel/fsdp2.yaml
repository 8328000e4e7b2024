data_parallel: fsdp2
