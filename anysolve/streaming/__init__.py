"""Fits over data that is larger than memory, or spread over machines."""
