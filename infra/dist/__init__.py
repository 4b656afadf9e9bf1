"""Several processes: ranks, their shares of a batch, FSDP and tensor parallelism."""
