"""The whole conditional distribution of the response."""
