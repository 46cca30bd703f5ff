"""All that Shoal knows of the models and files of Transformers and PEFT.

It knows nothing of sharding, which uses it to find a model's first weights.
"""
