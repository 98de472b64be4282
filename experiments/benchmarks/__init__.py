"""Speed beside the peers, a file for each case."""
