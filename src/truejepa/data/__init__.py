"""Sources, shards, splits, windows and the DataModule."""
