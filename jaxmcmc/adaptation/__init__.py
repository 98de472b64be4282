"""What warm-up learns from all chains together. docs/tuning.md gives the algorithm."""
