"""Adapters that give the engine the interfaces of DeepSpeed and Hugging Face."""
