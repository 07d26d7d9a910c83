"""The vision tower (MoonViT-3d) and the projector. An item is one image or one clip of video.

Axes: N patches, I items, M tokens after merging, H heads, D width, P the side of a patch.
"""
