"""The placement for CPU ranks on one host, which share one copy of the model."""
