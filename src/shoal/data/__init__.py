"""Deals samples out to the ranks, in an order that does not depend on how many there are."""
