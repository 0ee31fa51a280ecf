# Fit and time glmnet for path_baselines.py. Arrays are files of float64 in DIRECTORY.
# For each tolerance on standard input, it writes the path and prints the fit time.
#
# Usage: Rscript glmnet_worker.R DIRECTORY FAMILY

suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])

read_array <- function(name) readBin(name, "double", file.size(name) / 8)
write_array <- function(values, name) writeBin(as.double(values), name)

y <- read_array("y")
lambda <- read_array("lambda")
if (file.exists("indptr")) {
  indptr <- read_array("indptr")
  x <- Matrix::sparseMatrix(
    i = read_array("indices"), p = indptr, x = read_array("x"),
    dims = c(length(y), length(indptr) - 1), index1 = FALSE
  )
} else {
  x <- matrix(read_array("x"), length(y))
}

input <- file("stdin", "r")
cat("ready\n")
while (length(tol <- as.double(readLines(input, 1)))) {
  invisible(gc())
  start <- Sys.time()
  fit <- suppressWarnings(glmnet(
    x, y, arguments[2],
    lambda = lambda, standardize = FALSE, control = list(thresh = tol, maxit = 1e7)
  ))
  seconds <- as.double(Sys.time() - start, units = "secs")
  write_array(fit$a0, "fit_intercepts")
  write_array(fit$beta@x, "fit_values")
  write_array(fit$beta@i, "fit_indices")
  write_array(fit$beta@p, "fit_indptr")
  cat(seconds, "\n")
}
