"""The event log that every worker follows."""
