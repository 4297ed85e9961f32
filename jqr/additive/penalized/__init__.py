"""Penalised estimation: Newton's method, the interior-point method and the choice of lambdas."""
