"""The placement for ranks that cannot share memory: ZeRO, on torch.distributed."""
