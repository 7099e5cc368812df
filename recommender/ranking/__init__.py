"""The ranker interface, its query and result types, and the code that all rankers share."""
