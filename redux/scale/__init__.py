"""Reductions in parts: over the ranks of a group, and in chunks under a memory budget. Internal."""
