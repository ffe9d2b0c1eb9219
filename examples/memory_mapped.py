"""Fit a file that need not fit in memory, with a progress bar and a checkpoint.

    python examples/memory_mapped.py rows.npy

The last column is the target. A missing file is filled with made-up rows. Interrupt the run and
start it again: it resumes from the checkpoint, which is removed once the fit is done.
"""

import sys
from pathlib import Path

import numpy as np
from tqdm import tqdm

import anysolve

CHUNK = 100_000
path = Path(sys.argv[1] if len(sys.argv) > 1 else "rows.npy")
checkpoint = path.with_suffix(".checkpoint.npz")

if not path.exists():
    X = np.random.default_rng(0).standard_normal((1_000_000, 4), dtype=np.float32)
    X[:, 3] += 1 + X[:, :3] @ [2, -3, 0.5]
    np.save(path, X)

rows = np.load(path, mmap_mode="r")
stream = anysolve.load(checkpoint) if checkpoint.exists() else anysolve.Accumulator()
done = int(stream.fit().nobs) if checkpoint.exists() else 0
for start in tqdm(range(done, len(rows), CHUNK), unit="chunk"):
    chunk = rows[start : start + CHUNK]
    stream.update(chunk[:, :-1], chunk[:, -1])
    stream.save(checkpoint)
print(stream.fit().summary())
checkpoint.unlink()
