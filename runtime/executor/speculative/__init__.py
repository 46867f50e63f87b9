"""A rank's part of speculative decoding: proposing drafts and verifying them."""
