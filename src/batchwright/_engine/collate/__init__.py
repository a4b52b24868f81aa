"""Gathering, padding, stacking, shifting and segmenting, each implemented once."""
