"""Adapters that give the engine the interfaces of DeepSpeed (deepspeed/) and Hugging Face (hf/).

They hold no training logic. They may import `engine` and the layers below it.
"""
