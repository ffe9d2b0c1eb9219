"""Least-squares solvers, written once against the array API."""
