"""The neutral cache type, and what describes and stores it. Knows no codec and no engine."""
