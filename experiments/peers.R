# The R peers, for the Python studies beside this file:
#   Rscript peers.R METHOD DATA.csv FORMULA LEVELS REPEATS OUT.csv [EDGES.csv]
# It writes the fitted values, and prints the median time of the repeats after the first.
# FORMULA has jqr's spelling, with s(x, k=..), te(x1, x2), re(child) and mrf(district).
arguments <- commandArgs(trailingOnly = TRUE)
method <- arguments[1]
data <- read.csv(arguments[2])
levels <- as.numeric(strsplit(arguments[4], ",")[[1]])
y <- data[[trimws(sub("~.*", "", arguments[3]))]]
if ("child" %in% names(data)) data$child <- factor(data$child)

if (length(arguments) > 6) {
  # qgam fails on a region without rows, so the peers get the smaller map of those that have any.
  data$district <- factor(data$district)
  ends <- apply(read.csv(arguments[7]), 2, match, levels(data$district))
  adjacency <- diag(0, nlevels(data$district))
  adjacency[na.omit(rbind(ends, ends[, 2:1]))] <- 1
  laplacian <- diag(rowSums(adjacency)) - adjacency
  dimnames(laplacian) <- list(levels(data$district), levels(data$district))
}

respelled <- function(smooth, field, linear = "\\1") {
  text <- gsub("\\b(z[0-9]+)", linear, arguments[3])
  text <- gsub("\\bre\\((\\w+)\\)", "s(\\1, bs='re')", text)
  text <- gsub("\\bte\\((.*)\\)", "te(\\1, bs='ps', k=8)", text)
  text <- gsub("\\bs\\((\\w+), k=([0-9]+)\\)", smooth, text)
  as.formula(gsub("mrf(district)", field, text, fixed = TRUE), env = globalenv())
}
for_mgcv <- respelled("s(\\1, bs='ps', k=\\2)", "s(district, bs='mrf', xt=list(penalty=laplacian))")
# mboost's bmrf needs BayesX, and brandom costs about the same.
for_mboost <- respelled("bbs(\\1)", "brandom(district, df=4)", "bols(\\1)")

boosted <- function(tau) {
  gamboost(for_mboost, data, family = QuantReg(tau), control = boost_control(mstop = 1000))
}
linear <- function(solver) {
  function(tau) {
    x <- model.matrix(for_mgcv, data)
    drop(x %*% rq.fit(x, y, tau, method = solver)$coefficients)
  }
}
kept <- file.path(dirname(arguments[6]), "model.rds")
peers <- list(
  bam = list("mgcv", function(tau) {
    data$weight <- 0.5
    for (round in 1:30) {
      found <- fitted(bam(for_mgcv, data = data, weights = weight, discrete = TRUE))
      weight <- ifelse(y < found, 1 - tau, tau)
      if (all(weight == data$weight)) break
      data$weight <- weight
    }
    found
  }),
  qgam = list("qgam", function(tau) {
    capture.output(found <- qgam(for_mgcv, data, tau, discrete = nrow(data) > 1000))
    fitted(found)
  }),
  mboost = list("mboost", function(tau) fitted(boosted(tau))),
  cvrisk = list("mboost", function(tau) {
    found <- boosted(tau)
    folds <- cv(model.weights(found), "kfold", B = 5)
    fitted(found[mstop(cvrisk(found, folds, papply = lapply))])
  }),
  predict = list("qgam", function(tau) predict(model, data)),
  interval = list("qgam", function(tau) predict(model, data, se.fit = TRUE)$se.fit),
  saved = list("mgcv", function(tau) predict(readRDS(kept), data)),
  save = list("qgam", function(tau) saveRDS(model, kept)),
  rq = list("quantreg", function(tau) fitted(rq(for_mgcv, tau, data))),
  `rq-pfn` = list("quantreg", function(tau) predict(rq(for_mgcv, tau, data, method = "pfn"), data)),
  fn = list("quantreg", linear("fn")),
  pfn = list("quantreg", linear("pfn"))
)

suppressMessages(library(peers[[method]][[1]], character.only = TRUE))
if (method %in% c("predict", "interval", "save")) {
  invisible(capture.output(model <- qgam(for_mgcv, data, levels, discrete = nrow(data) > 1000)))
}
times <- c()
for (run in seq_len(as.integer(arguments[5]))) {
  start <- Sys.time()
  found <- suppressWarnings(sapply(levels, peers[[method]][[2]]))
  times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
  if (times[1] > 3 || (run > 1 && sum(times) > 2)) break
}
write.csv(found, arguments[6], row.names = FALSE)
cat(median(if (length(times) > 1) times[-1] else times))
