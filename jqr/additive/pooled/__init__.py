"""The pooled location and scale model, from which automatic fits take their bases and scales."""
