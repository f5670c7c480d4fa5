"""What runs around a compiled frame on every call: packing lists, and running the original if a check fails."""
