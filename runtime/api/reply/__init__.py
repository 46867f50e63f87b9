"""From a reply's tokens to its text: decoded, parsed if it is a chat, and cut at a stop."""
