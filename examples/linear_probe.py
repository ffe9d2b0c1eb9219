"""A closed-form linear probe on a frozen network's features, against gradient descent."""

import time

import torch
from sklearn.datasets import load_digits

import anysolve
from anysolve.torch import to_linear

device, ridge = "cuda" if torch.cuda.is_available() else "cpu", 1.0
torch.manual_seed(0)
images, labels = (torch.as_tensor(each, device=device) for each in load_digits(return_X_y=True))
frozen = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU()).to(device)
with torch.no_grad():
    features = frozen(images.float() / 16)
X, Y = features[:1400], torch.nn.functional.one_hot(labels[:1400]).float()


def loss(probe):
    return ((probe(X) - Y).square().sum() + ridge * probe.weight.square().sum()) / len(X)


def closed_form():
    return to_linear(anysolve.fit(X, Y, ridge=ridge))


def gradient_descent():
    probe = torch.nn.Linear(512, 10, device=device)
    optimiser = torch.optim.Adam(probe.parameters(), lr=3e-3)
    for _ in range(1000):
        optimiser.zero_grad()
        loss(probe).backward()
        optimiser.step()
    return probe


print(f"On {device}")
closed_form()  # the first call loads the libraries
for train in (closed_form, gradient_descent):
    start = time.perf_counter()
    probe = train()
    reached, seconds = loss(probe).item(), time.perf_counter() - start
    accuracy = (probe(features[1400:]).argmax(1) == labels[1400:]).float().mean()
    print(
        f"{train.__name__:>16}: {seconds:.3f} s, loss {reached:.5f}, test accuracy {accuracy:.3f}"
    )
