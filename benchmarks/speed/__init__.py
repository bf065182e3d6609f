"""kvcompress beside its peers, in one run. docs/performance.md has the command and the method."""
