"""Newton's method for a smooth loss plus penalties, which also chooses the lambdas."""
