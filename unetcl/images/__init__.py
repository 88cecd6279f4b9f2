"""Reading, preprocessing, tiling and writing images."""
