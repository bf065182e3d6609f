"""One file for each other program whose caches we read. Each has a `DumpFile`, which may write them too."""
