"""From pixels to masks and probabilities."""
