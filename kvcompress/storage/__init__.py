"""Prefixes kept in tiers: memory, disk and Redis. Knows no engine."""
