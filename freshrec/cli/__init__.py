"""The freshrec command."""
