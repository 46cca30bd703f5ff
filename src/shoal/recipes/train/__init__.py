"""`shoal train`. `finetune.py` is its launcher, and `train_rank.py` is each of its ranks."""
