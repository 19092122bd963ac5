"""Speaks to servers, of either era and over any transport, and shows each as one Handler."""
