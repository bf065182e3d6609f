"""One file for each tier. Tiers know only keys and bytes."""
