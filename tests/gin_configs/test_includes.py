"""Which file a name means, and includes that never end."""

import unicodedata

import pytest

from gin_configs import load
from optimizers import SGD, Adam

pytestmark = pytest.mark.filterwarnings("error")


def sgd(rate):
    return f"optimizer = @SGD()\nSGD.learning_rate = {rate}\n"


@pytest.mark.parametrize("name", ["adam.gin", "gin_configs/adam.gin"])
def test_shipped_file_by_name_and_by_include(write, name):
    assert load(name) == Adam()
    assert load(write(f'include "{name}"\nAdam.beta2 = 0.95')) == Adam(beta2=0.95)


def test_own_file_wins_over_a_shipped_one_that_it_can_still_include(write):
    write('include "gin_configs/adam.gin"\nAdam.beta1 = 0.5', "adam.gin")
    assert load("adam.gin") == Adam(beta1=0.5)


def test_path_objects_and_the_home_folder(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write(sgd(0.5), "home/run.gin")
    assert load(tmp_path / "home" / "run.gin") == load("~/run.gin") == SGD(0.5)


def test_include_looks_beside_the_file_before_the_working_directory(write):
    write(sgd(0.1), "base.gin")
    run = write('include "base.gin"', "configs/run.gin")
    assert load(run) == SGD(0.1)
    write(sgd(0.2), "configs/base.gin")
    assert load(run) == SGD(0.2)


def test_each_include_is_relative_to_its_own_file(write):
    write(sgd(0.5), "a/c/rate.gin")
    write('include "../c/rate.gin"', "a/b/base.gin")
    assert load(write('include "b/base.gin"', "a/run.gin")) == SGD(0.5)


def test_include_beside_the_target_of_a_link(write, tmp_path):
    write(sgd(0.5), "configs/base.gin")
    (tmp_path / "latest.gin").symlink_to(write('include "base.gin"', "configs/run.gin"))
    assert load("latest.gin") == SGD(0.5)


@pytest.mark.parametrize("on_disk", ["NFC", "NFD"])
def test_accents_and_spaces_in_folder_names(write, on_disk):
    write(sgd(0.5), "mes études/" + unicodedata.normalize(on_disk, "réglages/base.gin"))
    run = write('include "réglages/base.gin"', "mes études/run.gin")
    assert load(run) == SGD(0.5)


@pytest.mark.parametrize("spelling", [r'"new\base.gin"', r'"new\\base.gin"', r'r"new\base.gin"'])
def test_windows_separators(write, spelling):
    write(sgd(0.5), "new/base.gin")
    assert load(write(f"include {spelling}")) == SGD(0.5)


def test_include_from_a_python_package(write, tmp_path, monkeypatch):
    write(sgd(0.5), "site/lab_configs/base.gin")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert load(write('include "lab_configs/base.gin"')) == SGD(0.5)


def test_statements_apply_in_order_and_a_file_may_be_included_twice(write):
    write(sgd(0.1), "base.gin")
    twice = write('include "base.gin"\nSGD.learning_rate = 0.2\ninclude "base.gin"')
    later = write("SGD.learning_rate = 0.3", "later.gin")
    assert load(twice) == SGD(0.1)
    assert load(twice, later) == SGD(0.3)
    assert load(twice, later, bindings=["SGD.learning_rate = 0.4"]) == SGD(0.4)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("adamww.gin", "Did you mean `adamw.gin`"),
        ("adamw", "Did you mean `adamw.gin`"),
        ("gin_configs/nfnte.gin", "Did you mean `nfnet.gin`"),
        ("gin_config/adamw.gin", "The shipped files are .*adamw.gin"),
        ("configs/basline.gin", "Did you mean `baseline.gin`"),
        ("notepad.gin", "Did you mean `notepad.gin.txt`"),
        ("xyz.gin", "The shipped files are adafactor.gin, adam.gin"),
    ],
)
def test_missing_file_gets_a_suggestion(write, name, advice):
    write("", "configs/baseline.gin")
    write("", "notepad.gin.txt")
    with pytest.raises(FileNotFoundError, match=f"^There is no gin file `{name}`.*{advice}"):
        load(name)
    with pytest.raises(FileNotFoundError, match=f"^run.gin, line 2: There is no .*{advice}"):
        load(write(f'\ninclude "{name}"'))


def test_folder_is_refused(write):
    write("", "configs/run.gin")
    with pytest.raises(IsADirectoryError, match="`configs` is a folder"):
        load("configs")


def test_error_in_an_included_file_names_that_file(write):
    write("\n\nAdam.beta1 = true", "configs/base.gin")
    with pytest.raises(ValueError, match=r"^configs/base\.gin, line 3: "):
        load(write('include "configs/base.gin"'))


def test_file_that_includes_itself(write):
    with pytest.raises(ValueError, match=r"line 1: .*cycle run\.gin -> run\.gin"):
        load(write('include "./run.gin"'))


def test_longer_cycle_is_named_without_what_leads_to_it(write):
    write('include "b.gin"', "a.gin")
    write('\ninclude "a.gin"', "b.gin")
    with pytest.raises(ValueError, match=r"^b\.gin, line 2: .*cycle a\.gin -> b\.gin -> a\.gin"):
        load(write('include "a.gin"'))


def test_includes_go_64_deep(write):
    write(sgd(0.5), "0.gin")
    for depth in range(1, 66):
        write(f'include "{depth - 1}.gin"', f"{depth}.gin")
    assert load("64.gin") == SGD(0.5)
    with pytest.raises(ValueError, match="Includes are nested deeper than 64"):
        load("65.gin")


def test_includes_that_double_at_each_level_are_refused(write):
    write("", "0.gin")
    for depth in range(1, 41):
        write(f'include "{depth - 1}.gin"\n' * 2, f"{depth}.gin")
    with pytest.raises(ValueError, match="More than 1,000 files"):
        load("40.gin")
