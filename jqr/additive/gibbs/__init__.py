"""Bayesian quantile regression by Gibbs sampling."""
