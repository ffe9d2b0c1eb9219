"""Name the value that made a problem unsolvable. Runs only on the way to an error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..backends import Array, Backend


@dataclass(frozen=True)
class Labels:
    """What the caller calls things."""

    matrix: str = "A"
    targets: str = "b"
    columns: Sequence[str] | None = None
    remedy: str = (
        'Remove or fill it, give its row a weight of zero, or pass missing="propagate" to get NaN '
        "for just the results that it affects."
    )


def first_where(backend: Backend, mask: Array) -> tuple[int, ...] | None:
    if not backend.flags(mask)[0]:
        return None
    xp = backend.xp
    flat = xp.argmax(backend.cast(xp.reshape(mask, (-1,)), xp.int8))
    return tuple(int(i) for i in np.unravel_index(int(flat), tuple(mask.shape)))


def in_member(batch: Sequence[int]) -> str:
    if not batch:
        return ""
    return f" of batch member {batch[0] if len(batch) == 1 else tuple(batch)}"


def refuse_nonfinite(
    backend: Backend,
    name: str,
    x: Array,
    remedy: str,
    *,
    present: Array = None,
    columns: Sequence[str] | None = None,
    vector: bool = False,
) -> None:
    xp = backend.xp
    if x is None or backend.describe(x.dtype)[0] == "exact":
        return
    x = backend.asarray(x)
    bad = ~xp.isfinite(x) if present is None else ~xp.isfinite(x) & present
    place = first_where(backend, bad)
    if place is None:
        return
    *batch, row, column = place
    kind = "NaN" if bool(xp.isnan(xp.broadcast_to(x, bad.shape)[place])) else "an infinity"
    label = column if columns is None else repr(columns[column])
    where = f"row {row}" if vector else f"row {row}, column {label}"
    raise ValueError(f"{name} holds {kind} at {where}{in_member(batch)}. {remedy}")


def refuse_bad_weights(backend: Backend, weights: Array) -> None:
    """Negative or all-zero weights, which no setting of `missing` excuses."""
    weights = backend.cast(weights, backend.floating(double=True))
    if (place := first_where(backend, weights < 0)) is not None:
        raise ValueError(
            f"weights is negative ({float(weights[place]):g}) at row {place[-2]}"
            f"{in_member(place[:-2])}. Use zero to leave a row out."
        )
    if (place := first_where(backend, backend.xp.all(weights == 0, axis=-2))) is not None:
        raise ValueError(
            f"All weights{in_member(place[:-1])} are zero, which leaves no rows. "
            "Give at least one complete row a positive weight."
        )


def refuse_bad_values(backend: Backend, labels: Labels, A: Array, b: Array, weights: Array) -> None:
    present = None
    if weights is not None:
        refuse_bad_weights(backend, weights)
        refuse_nonfinite(backend, "weights", weights, "Use zero to leave a row out.", vector=True)
        present = weights != 0
    remedy, vector = labels.remedy, b is not None and b.shape[-1] == 1
    refuse_nonfinite(backend, labels.matrix, A, remedy, present=present, columns=labels.columns)
    refuse_nonfinite(backend, labels.targets, b, remedy, present=present, vector=vector)


def explain(
    backend: Backend, labels: Labels, A: Array, b: Array, weights: Array, ridge: Array
) -> ValueError:
    """The error for values that a solver refused."""
    try:
        if ridge is not None:
            ridge = backend.cast(ridge, backend.floating(double=True))
            if place := first_where(backend, ~((ridge >= 0) & backend.xp.isfinite(ridge))):
                return ValueError(
                    f"ridge{in_member(place[:-2])} is {float(ridge[place]):g}, but must be finite "
                    "and not negative. Use 0 for no penalty."
                )
        refuse_bad_values(backend, labels, A, b, weights)
    except ValueError as error:
        return error
    return ValueError(
        f"{labels.matrix} or {labels.targets} overflows once weighted. Rescale the data or weights."
    )
