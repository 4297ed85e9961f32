# The R peers of distribution_tables.py:
#   Rscript distribution_tables.R METHOD TRAIN.csv TEST.csv FORMULA LEVELS OUT.csv
# It writes the test rows' quantiles, with a column for each level, and prints the fit's seconds.
arguments <- commandArgs(trailingOnly = TRUE)
train <- read.csv(arguments[2], stringsAsFactors = TRUE)
test <- read.csv(arguments[3], stringsAsFactors = TRUE)
for (name in names(Filter(is.factor, train))) test[[name]] <- factor(test[[name]], levels(train[[name]]))
text <- arguments[4]
levels <- as.numeric(strsplit(arguments[5], ",")[[1]])
right <- function(text) as.formula(sub(".*~", "~", text))
timed <- function(fit) {
  start <- proc.time()[["elapsed"]]
  capture.output(found <- fit)
  cat(proc.time()[["elapsed"]] - start, "\n")
  found
}

peers <- list(
  # Box-Cox t with log links, or Johnson's SU if y is not positive. Only mu and sigma vary.
  gamlss = function() {
    suppressMessages(library(gamlss))
    smooth <- gsub("\\bs\\(", "pb(", text)
    family <- if (min(train$y) > 0) "BCTo" else "JSU"
    call <- bquote(gamlss(.(as.formula(smooth)), sigma.formula = .(right(smooth)),
                          family = .(as.name(family)), data = train, n.cyc = 50))
    model <- timed(eval(call, globalenv()))
    capture.output(at <- predictAll(model, newdata = test[names(test) != "y"], data = train))
    sapply(levels, function(tau) get(paste0("q", family))(tau, at$mu, at$sigma, at$nu, at$tau))
  },
  gaulss = function() {
    suppressMessages(library(mgcv))
    model <- timed(gam(list(as.formula(text), right(text)), data = train, family = gaulss()))
    errors <- (train$y - fitted(model)[, 1]) * fitted(model)[, 2]
    at <- predict(model, test, type = "response")
    at[, 1] + outer(1 / at[, 2], quantile(errors, levels))
  },
  qgam = function() {
    suppressMessages(library(qgam))
    model <- timed(mqgam(list(as.formula(text), right(text)), train, levels))
    sapply(levels, function(tau) qdo(model, tau, predict, newdata = test))
  },
  ranger = function() {
    model <- timed(ranger::ranger(y ~ ., train, quantreg = TRUE, min.node.size = 20, seed = 1))
    predict(model, test, type = "quantiles", quantiles = levels)$predictions
  }
)
write.csv(suppressWarnings(peers[[arguments[1]]]()), arguments[6], row.names = FALSE)
