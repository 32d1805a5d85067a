"""Training on several processes: DDP, FSDP2 and DeepSpeed."""
