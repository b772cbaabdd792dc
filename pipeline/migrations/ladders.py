"""Ladders that began when a rung's heads were made narrower sooner than they were made fewer."""

LEAST_HEADS = 4
"""How many heads their rungs kept. Such a ladder goes on with those rungs."""
