"""The `blend` ranker: a small neural network, trained online on baskets, that combines several signals."""
