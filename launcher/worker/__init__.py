"""A rank's process: its hardware, boot, warm-up and probe, and the start of its loop."""
