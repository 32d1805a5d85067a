"""Trainers, their configs, sampling, checkpoints and distributed training."""
