"""Checkpoints: their format, finding a whole one, and saving them in the background."""
