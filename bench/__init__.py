"""The benchmark behind `make bench`. docs/performance.md describes the method."""
