"""Runs a model on images: in memory, from files, in tiles and batches, on one device or many."""
