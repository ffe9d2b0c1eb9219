"""Regression models and their statistics, over the solvers."""
