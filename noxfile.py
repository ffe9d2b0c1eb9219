"""`nox` runs lint and the tests on every back end.

`nox -s torch cupy -- --require-gpu` insists on a GPU.
"""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")


def install(session, *packages, groups=("test",), extras=""):
    wanted = nox.project.dependency_groups(PROJECT, *groups)
    session.install("--no-compile", "-e", f".[{extras}]" if extras else ".", *wanted, *packages)


def run_tests(session, backend):
    workers = "0" if "--require-gpu" in session.posargs else "2"
    session.env["OMP_WAIT_POLICY"] = "PASSIVE"  # one worker's idle threads would starve the other
    session.run("pytest", "-q", "-n", workers, "--backend", backend, *session.posargs)


def cuda_major():
    """The CUDA version that the driver supports, or None without a GPU."""
    if not shutil.which("nvidia-smi"):
        return None
    report = subprocess.run(["nvidia-smi"], capture_output=True, text=True, check=False)
    found = re.search(r"CUDA (?:UMD )?Version: *(\d+)", report.stdout)
    return min(int(found[1]), 13) if found and report.returncode == 0 else None


@nox.session
def lint(session):
    """ruff on all code; mypy and import-linter on the source."""
    install(session, groups=("lint",))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")


@nox.session
def numpy(session):
    """NumPy, with data frames, formulas, scikit-learn and Dask."""
    install(session, groups=("test", "ecosystem"), extras="formula,plot,dask")
    run_tests(session, "numpy")


@nox.session
def torch(session):
    """torch on the CPU and on CUDA; without a GPU, a simulated card stands in."""
    install(session, "array-api-strict", extras="torch")
    run_tests(session, "torch")


@nox.session
def cupy(session):
    """CuPy; without a GPU, tests/fake_cupy stands in."""
    major = cuda_major()
    install(session, *([f"cupy-cuda{major}x[ctk]"] if major else []))
    run_tests(session, "cupy")


@nox.session
def jax(session):
    """JAX, eager and under its transforms."""
    install(session, "jax")
    run_tests(session, "jax")


@nox.session
def strict(session):
    """array-api-strict, also on its device without float64."""
    install(session, "array-api-strict")
    run_tests(session, "strict")


@nox.session
def package(session):
    """A wheel and a git install each run a fit outside the checkout, with no extras."""
    script = (
        "import anysolve, importlib.resources as files;"
        "assert 'site-packages' in anysolve.__file__;"
        "assert files.files(anysolve).joinpath('py.typed').is_file();"
        "assert abs(anysolve.fit([0, 1, 2], [1, 3, 5]).coef[0] - 2) < 1e-12"
    )
    checkout = Path.cwd()
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("pip", "wheel", "--quiet", "--no-deps", checkout)
        for source in (*Path(folder).glob("*.whl"), f"git+{checkout.as_uri()}"):
            session.install("--no-compile", str(source))
            session.run("python", "-c", script)
            session.run("pip", "uninstall", "--quiet", "--yes", "anysolve")


@nox.session(default=False, python="3.14")  # dpnp has no build for 3.15
def dpnp(session):
    """dpnp, a real device library, on Intel's OpenCL runtime for the CPU."""
    install(session, "--ignore-requires-python", "dpnp", "intel-opencl-rt")
    runtime = Path(session.virtualenv.location, "lib", "libintelocl.so")
    session.env["OCL_ICD_FILENAMES"] = str(runtime)  # pip does not register it with the system
    run_tests(session, "dpnp")
