"""The HTTP API and the dashboard. `route_table` describes how to add a route."""
