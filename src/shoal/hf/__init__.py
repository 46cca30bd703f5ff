"""Builds, describes and reads the models and files of Transformers and PEFT.

It may import `optim` and below. It knows nothing of `sharding`, which uses it for initial weights.
"""
