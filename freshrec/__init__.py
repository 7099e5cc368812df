"""The user-facing layer: the command line, settings, file readers, reports and the HTTP server."""
