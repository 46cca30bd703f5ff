"""Builds, describes and reads the models and files of Transformers and PEFT.

`fusion/` gives their layers fused kernels. It may import `kernels` and below.
It knows nothing of `sharding`, which uses it for initial weights.
"""
