"""Reads the checkpoints of DeepSpeed and torch.distributed.checkpoint, as data alone."""
