data_parallel: ddp
