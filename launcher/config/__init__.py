"""The flags, their files and their synonyms, validated into one `ServerConfig`."""
