"""NVIDIA's GR00T-N1.7, with lerobot's class."""
