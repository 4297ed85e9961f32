"""Choosing a bandwidth: criteria, plug-in rules, the pilot and the automatic choice."""
