"""The "shoal" backend of torch.distributed: a `ProcessGroup` over the native core."""
