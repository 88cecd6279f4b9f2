"""The objects of a mask: found, numbered, measured and outlined tile by tile, so a mask is never held whole.

An object is a set of pixels of one class that touch at a side or a corner.
"""
