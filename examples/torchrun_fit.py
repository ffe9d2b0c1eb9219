"""One exact fit over the rows of every rank, on NCCL with GPUs and on gloo without.

torchrun --nproc-per-node 2 examples/torchrun_fit.py
"""

import os

import torch
import torch.distributed as dist

import anysolve

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
torch.manual_seed(dist.get_rank())

stream = anysolve.Accumulator()
for _ in range(20):  # this rank's share of the batches
    X = torch.randn(10_000, 3, device=device)
    stream.update(X, 1 + X @ torch.tensor([2, -3, 0.5], device=device) + torch.randn_like(X[:, 0]))
stream.all_reduce()

if dist.get_rank() == 0:
    print(stream.fit().summary())
dist.destroy_process_group()
