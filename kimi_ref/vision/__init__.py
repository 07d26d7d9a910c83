"""MoonViT-3d and the projector.

Axes: N patches, I items, M merged tokens, H heads, D width.
"""
