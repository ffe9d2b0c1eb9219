"""Train a feature extractor through a ridge head, on batches of few-shot tasks.

Each task has 2 examples of each digit and 64 features, so its problem is wide.
"""

import torch
from sklearn.datasets import load_digits

import anysolve

device, shots, queries = "cuda" if torch.cuda.is_available() else "cpu", 2, 5
torch.manual_seed(0)
images, labels = (torch.as_tensor(each, device=device) for each in load_digits(return_X_y=True))
by_digit = torch.stack([images[labels == digit][:170].float() / 16 for digit in range(10)])
training, held_out = by_digit[:, :120], by_digit[:, 120:]

layers = torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 64)
extractor = torch.nn.Sequential(*layers).to(device)
log_ridge = torch.zeros((), device=device, requires_grad=True)
digits = torch.arange(10, device=device)
support_targets = torch.eye(10, device=device).repeat_interleave(shots, 0)
query_labels = digits.repeat_interleave(queries)


def scores(pool, tasks):
    """(tasks, queries, 10): each task's head, fitted on its support set, applied to its queries."""
    picks = torch.rand(tasks, 10, pool.shape[1], device=device).argsort()[..., : shots + queries]
    features = extractor(pool[digits[:, None], picks])
    support, query = features[:, :, :shots].flatten(1, 2), features[:, :, shots:].flatten(1, 2)
    return anysolve.fit(support, support_targets[None], ridge=log_ridge.exp()).predict(query)


@torch.no_grad()
def accuracy():
    return (scores(held_out, 200).argmax(-1) == query_labels).float().mean().item()


print(f"On {device}. Held-out accuracy before: {accuracy():.3f}")
optimiser = torch.optim.Adam([*extractor.parameters(), log_ridge], lr=3e-3)
for _ in range(200):
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(
        10 * scores(training, 16).mT, query_labels.expand(16, -1)
    ).backward()
    optimiser.step()
print(f"Held-out accuracy after: {accuracy():.3f}, with a learned ridge of {log_ridge.exp():.3f}")
