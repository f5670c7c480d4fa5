"""Merges independent all-to-alls into one."""
