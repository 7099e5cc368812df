"""Lee and Park's exact user kNN: the `paper`, `pure` and `trending` rankers."""
