"""The leader's part of speculative decoding: which drafts to try, and how many count."""
