data_parallel: hsdp
