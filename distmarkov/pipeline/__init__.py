"""A whole study from one TOML file."""
