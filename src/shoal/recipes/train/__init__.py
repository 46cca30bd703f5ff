"""`shoal train`. `finetune.py` prepares a run once, and `train_rank.py` is each of its ranks."""
