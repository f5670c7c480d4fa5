"""FX graph in, FX graph out. Knows no device."""
