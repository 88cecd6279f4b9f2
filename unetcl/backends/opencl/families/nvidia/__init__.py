"""The NVIDIA tensor-core families: `general` takes any network, `only3x3` those of 3×3 convolutions."""
