# The R peers of additive_curves.py:
#   Rscript additive_curves.R METHOD DATA.csv LEVELS OUT.csv
# It writes the fitted quantiles of y given x, with a column for each level.
suppressMessages(library(qgam))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[2])
levels <- as.numeric(strsplit(arguments[3], ",")[[1]])

peers <- list(
  # An adaptive mean and a smooth scale, with the quantiles of the standardised residuals.
  gaulss = function() {
    found <- fitted(gam(list(y ~ s(x, bs = "ad", k = 60), ~ s(x)), data = data, family = gaulss()))
    location <- found[, 1]
    precision <- found[, 2]
    location + outer(1 / precision, quantile((data$y - location) * precision, levels))
  },
  qgam = function() {
    capture.output(model <- mqgam(list(y ~ s(x, k = 40), ~ s(x)), data, levels))
    sapply(levels, function(tau) qdo(model, tau, predict)[seq_len(nrow(data))])
  }
)
write.csv(suppressWarnings(peers[[arguments[1]]]()), arguments[4], row.names = FALSE)
