"""Padding, stacking, shifting and segmenting, each implemented once."""
