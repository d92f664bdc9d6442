"""The wheel works outside the checkout, for a program and for a type checker."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PACKAGES = ("learned_opt_base", "optimizers", "gin_configs")


def python(*args, cwd, site=""):
    env = os.environ | {"PYTHONPATH": str(site), "JAX_PLATFORMS": "cpu"}
    return subprocess.run([sys.executable, *args], cwd=cwd, env=env, text=True, capture_output=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which the wheel is installed."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package)
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    built = python("-m", "build", "--wheel", "--no-isolation", cwd=source)
    assert built.returncode == 0, built.stderr
    (wheel,) = (source / "dist").glob("*.whl")
    installed = python("-m", "pip", "install", "--no-deps", "--target", site, wheel, cwd=source)
    assert installed.returncode == 0, installed.stderr
    return site


@pytest.mark.parametrize("package", PACKAGES)
def test_the_wheel_holds_every_subpackage_and_gin_file(site, package):
    def files(root):
        patterns = ("*.py", "*.gin", "py.typed")
        return {path.relative_to(root) for each in patterns for path in root.rglob(each)}

    assert files(site / package) == files(ROOT / package) >= {pathlib.Path("py.typed")}


def test_the_first_example_and_the_gin_files(site, tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    program = f"""{example}
import gin, gin_configs, importlib.metadata, learned_opt_base, optimizers
assert importlib.metadata.version("learned-opt-base") == learned_opt_base.__version__
for package in (gin_configs, learned_opt_base, optimizers):
    assert package.__file__.startswith({str(site)!r})
gin.parse_config('include "gin_configs/adamw.gin"')
assert gin.get_configurable("optimizers.WeightDecay")() == gin_configs.load("adamw.gin")
"""
    result = python("-c", program, cwd=tmp_path, site=site)
    assert result.returncode == 0, result.stderr


def test_the_library_works_where_nnx_cannot_be_imported(site, tmp_path):
    program = """
import sys
sys.modules["flax.nnx"] = None
import gin_configs, jax.numpy as jnp, learned_opt_base, optimizers as o
opt = o.Freeze(o.SGDM(0.5), "a")
params = {"a": jnp.ones(2), "b": jnp.ones(2)}
learned_opt_base.describe(opt, params)
moved = opt.update(opt.init(params), params).params
assert (moved["a"][0], moved["b"][0]) == (1, 0.5)
"""
    result = python("-c", program, cwd=tmp_path, site=site)
    assert result.returncode == 0, result.stderr


def test_a_type_checker_sees_the_arguments(site, tmp_path):
    (tmp_path / "user.py").write_text(
        "from optimizers import Adam, Cosine, WeightDecay\n"
        "WeightDecay(Adam(Cosine(1e-3, warmup_steps=9), 0.9, moment_dtype='int8'), 0.1)\n"
        "Adam(betta1=0.9)\n"
        "Adam(beta1='high')\n"
        "WeightDecay(Adam())\n"
    )
    cache = f"--cache-dir={ROOT / '.mypy_cache'}"
    report = python("-m", "mypy", cache, "user.py", cwd=tmp_path, site=site).stdout
    assert re.findall(r"^user.py:(\d): error", report, re.MULTILINE) == ["3", "4", "5"], report
