"""Says whether an environment's torch and CUDA libraries belong together, by reading their files.

A *component* is one of NVIDIA's products, such as NCCL. A *library* is a file, a *wheel* is
whatever an installer has recorded, and a *finding* is a fault or a warning, with its fix.
"""
