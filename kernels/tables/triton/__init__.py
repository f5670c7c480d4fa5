"""Triton source, assembled by `sources.triton_source` and never imported: it names constants that are added there."""
