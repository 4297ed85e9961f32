"""Figures. Matplotlib loads with this package, on the first plot."""
