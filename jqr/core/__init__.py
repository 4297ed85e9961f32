"""What every engine shares: arguments, losses, dispatch between NumPy and JAX, derivatives."""
