"""Images and video to patches, as each release's processor makes them."""

from kimi_ref.media.config import Background, MediaConfig, VideoConfig
from kimi_ref.media.pipeline import count_tokens, describe, preprocess
from kimi_ref.media.plan import Item
from kimi_ref.media.settings import media_config
from kimi_ref.media.visuals import Video

__all__ = [
    "Background",
    "Item",
    "MediaConfig",
    "Video",
    "VideoConfig",
    "count_tokens",
    "describe",
    "media_config",
    "preprocess",
]
