"""What the front process and the ranks both derive from the flags: layouts and sizes. No torch."""
