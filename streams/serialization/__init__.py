"""Records to events, and rankings to messages."""
