"""Groups independent embedding lookups into one call."""
