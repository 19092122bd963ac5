"""Finds out what a server really speaks. It calls no tool, and ends every session that it opens."""
