"""What several passes, or the pipeline around them, use."""
