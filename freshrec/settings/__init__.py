"""Loading settings from flags, variables and freshrec.toml."""
