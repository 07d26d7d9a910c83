"""Judging a long run on a sample of its tokens, in time that grows linearly with its length."""

from kimi_ref.parity.sampling.choosing import sampled

__all__ = ["sampled"]
