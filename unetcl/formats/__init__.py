"""Model files and extracted folders, read into a Graph."""
