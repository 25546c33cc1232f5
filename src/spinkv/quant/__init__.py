"""Vectors to codes and back. Knows nothing of attention."""
