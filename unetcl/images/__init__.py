"""Reading and writing files, and nothing else. Every file is seen with its axes as z, y, x."""
