"""The subcommands of `flipserve`: plan, bench, verify and store."""
