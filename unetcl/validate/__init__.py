"""Dumps, comparison, self-test and benchmark."""
