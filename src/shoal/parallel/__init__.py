"""Splits one model across ranks: its layers, its sequences and its experts."""
