"""Pure rules for when to publish a list or a notification."""
