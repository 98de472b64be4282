"""Each experiment's figures, drawn from plain arrays."""
