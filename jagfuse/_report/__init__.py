"""The report: its data, and its rendering as text, as files and as a page."""
