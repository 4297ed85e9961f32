"""The design matrix of an additive model, its Gram matrices and their Cholesky factors."""
