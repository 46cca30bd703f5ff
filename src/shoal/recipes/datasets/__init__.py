"""Reads text and conversations, and turns them into samples of tokens."""
