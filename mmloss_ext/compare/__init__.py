"""Trains several configs over several seeds, and reports how they differ."""
