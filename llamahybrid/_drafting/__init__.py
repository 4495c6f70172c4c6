"""Speculative decoding: a drafter proposes tokens, and the model checks them in one pass."""
