"""A regression with clustered errors over Parquet files, on a local Dask cluster."""

import tempfile

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.distributed import Client

import anysolve


def write_trips(folder):
    rng = np.random.default_rng(0)
    for part in range(8):
        km, minutes = rng.gamma(2, 3, 50_000), rng.gamma(3, 5, 50_000)
        fare = 3 + 1.5 * km + 0.4 * minutes + rng.normal(0, 2, 50_000)
        trips = {
            "km": km,
            "minutes": minutes,
            "fare": fare,
            "driver": rng.integers(500, size=50_000),
        }
        pd.DataFrame(trips).to_parquet(f"{folder}/{part}.parquet")


if __name__ == "__main__":
    cluster = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, tempfile.TemporaryDirectory() as folder:
        write_trips(folder)
        trips = dd.read_parquet(folder)
        model = anysolve.fit(
            trips[["km", "minutes"]], trips["fare"], cov_type="cluster", clusters=trips["driver"]
        )
    print(model.summary())
