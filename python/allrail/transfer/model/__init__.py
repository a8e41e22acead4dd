"""Finds a model's state and pins its memory."""
