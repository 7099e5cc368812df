"""The private Redis process of embedded mode."""
