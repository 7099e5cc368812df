"""The work that is done under a lease: storing, ranking and publishing."""
