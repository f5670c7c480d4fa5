"""The shared vocabulary: row loops, jagged and table ops, and diagnostics."""
