"""Neural fields and differential equations: `--only fields`."""
