"""A mistake is reported with its place, its cause and what to write."""

import gin
import pytest

from gin_configs import load
from optimizers import SGD, Adam

pytestmark = pytest.mark.filterwarnings("error")

UNPARSABLE = [
    ("Adam.bias_correction = true", "`true` is not a gin value. Write True."),
    ("Adam.bias_correction = FALSE", "Write False."),
    ("Adam.moment_dtype = null", "Write None."),
    ("Adam.beta1 = 1/3", "gin does no arithmetic. Write 0.3333333333333333 for `1/3`."),
    ("Adam.beta1 = 1 - 1/4", "Write 0.75 for `1 - 1/4`."),
    ("Adam.beta1 = (1 + 1) / 4", "Write 0.5 for `(1 + 1) / 4`."),
    ("Adam.epsilon = 10^-8", "Write 1e-08 for `10^-8`."),
    ("Adam.epsilon = 1/0", "gin does no arithmetic."),
    ("Adam.epsilon = 9**9**9**9", "gin does no arithmetic."),
    ('WeightDecay.mask = [("a/b", 1/2)]', "Write 0.5 for `1/2`."),
    ("Adam.learning_rate = %RATE * 2", "gin does no arithmetic."),
    ("Adam.learning_rate = -%RATE", "gin cannot negate a macro"),
    ("Adam.beta1 = 0,9", "The decimal mark is a point. Write 0.9."),
    ("Cosine.warmup_steps = 10,000", "Write 10000, or 10.000."),
    ("Cosine.warmup_steps = 1\u202f000\u202f000", "Write 1000000."),
    ("Cosine.warmup_steps = 10k", "`10k` is not a number."),
    ("Cosine.warmup_steps = 010", "cannot start with 0. Write 10."),
    ("Cosine.warmup_fraction = 3%", "gin has no percentages. Write 0.03."),
    ("Adam.beta1 = +0.9", "no plus sign. Write 0.9."),
    ("Adam.epsilon = 1\u00d710", "U+00D7 (MULTIPLICATION SIGN)"),
    ("WeightDecay.mode = l2", 'Write "l2" for a string, or %l2 for a macro.'),
    ("Adam.moment_dtype = jnp.bfloat16", 'Write "bfloat16".'),
    ("WeightDecay.opt = Adam()", "`Adam` is not a gin value. Write @Adam()."),
    ("WeightDecay.opt = @Adam(1e-3)", "A reference takes no arguments. Write @Adam()"),
    ("WeightDecay.opt = Adam(beta1=0.5)", "A reference takes no arguments. Write @Adam()"),
    ("Adam.beta1: 0.9", "Write `Adam.beta1 = ...`."),
    ("Adam.beta1 == 0.9", "Write `Adam.beta1 = ...`."),
    ("Adam.beta1 0.9", "The `=` is missing."),
    ("Adam.beta1 =", "The value is missing."),
    ("Adam.beta1 = 0.9,", "without a comma"),
    ("Adam.beta1 = 0.9;", "with no `;`"),
    ("Adam.learning-rate = 0.1", "cannot contain a space or a hyphen"),
    ("%RATE = 0.1", "Write `RATE = ...`."),
    ("Stair.steps = 10, 20", "Several values need brackets"),
    ("Stair.steps = [10, 20", "This `[` is never closed."),
    ("Stair.steps = [10, 20)", "is closed by `)`"),
    ("Stair.steps = 10]", "This `]` closes nothing."),
    ("Stair.steps = [10 20]", "gin cannot parse this: Expected ',' or ']'."),
    ("Stair.steps = {[1]: 2}", "unhashable"),
    ('WeightDecay.mode = "l2', "A quotation mark is never closed."),
    ("Adam:", "must be indented"),
    ("// it's a comment", "Comments in gin start with `#`."),
    ("Adam.beta1 = 0.9 // momentum", "Comments in gin start with `#`."),
    ("<<<<<<< HEAD", "merge conflict"),
    ("```gin", "Markdown fence"),
    ("--gin_param=Adam.beta1=0.9", "belongs on the command line"),
    ("include base.gin", 'Write include "file.gin"'),
    ("Stair.steps = " + "[" * 65 + "]" * 65, "Brackets are nested deeper than 64."),
]
MISSPELT = [
    ("optimizer = @Adma()", "named `Adma` is registered with gin. Did you mean `Adam`?"),
    ("optimizer = @ADAM()", "Did you mean `Adam`?"),
    ("optimizer = @a/optimizers.Cosin()", "Did you mean `optimizers.Cosine`?"),
    ("optimizer = @optimisers.Adam()", "Did you mean `optimizers.Adam`?"),
    ("optimizer = @Qqq()", "Import the module that registers it."),
    ("WieghtDecay.mode = 'l2'", "Did you mean `WeightDecay`?"),
    ("Adam.learnig_rate = 0.1", "no argument `learnig_rate`. Did you mean `learning_rate`?"),
    ("Adam.lr = 0.1", "Did you mean `learning_rate`?"),
    ("Adam.qqq = 0.1", "Adam takes learning_rate, beta1, beta2,"),
    ("Adam.weight_decay = 0.1", "That is an argument of WeightDecay."),
    ("import optimisers", "No module named 'optimisers'. Did you mean `optimizers`?"),
    ("from __gin__ import dynamic", "dynamic_registration"),
    ("Adam.beta1 = %BETA", "The macro %BETA is never defined. Add `BETA = ...`."),
    ("Adam.beta1 = %gin.REQUIRED", "marked as required"),
]
REFUSED = [
    ("Adam.beta1 = 1.0", "Adam: beta1 must be a number in [0, 1), got 1.0."),
    ('Adam.learning_rate = "1e-3"', "without quotes: 1e-3."),
    ("Cosine.peak = '0.1'", "without quotes: 0.1."),
    ('Adam.bias_correction = "false"', "Write False without quotes."),
    ('WeightDecay.mask = [(".*", "2")]', "without quotes: 2."),
    ('WeightDecay.opt = "@Adam()"', "Write @Adam() without quotes."),
    ('WeightDecay.mode = "decupled"', "Did you mean `decoupled`?"),
    ("WeightDecay.opt = @Adam", "@Adam() in gin."),
    ("Adam.learning_rate = @Cosine", "@Cosine() in gin."),
    ("WeightDecay.mask = @Weights", "@Weights() in gin."),
    ("optimizer = @Adam", "write @Adam()."),
    ('optimizer = "Adam"', "Write @Adam(), without quotes."),
    ("optimizer = @Cosine()", "`optimizer` must be an Optimizer"),
    ("WeightDecay.opt = @AGC()", "AGC needs `opt`. Add `AGC.opt = ...`."),
    ("WeightDecay.opt = @inner/AGC()", "Add `inner/AGC.opt = ...`."),
    ("WeightDecay.opt = @WeightDecay()", "cycle @optimizers.WeightDecay() -> @WeightDecay()."),
    ("optimizer = %optimizer", "cycle %optimizer -> %optimizer."),
]


def message_of(*files, bindings=()):
    with pytest.raises((ValueError, TypeError)) as caught:
        load(*files, bindings=bindings)
    assert type(caught.value) in (ValueError, TypeError)
    assert "In call to configurable" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("line", "advice"), UNPARSABLE + MISSPELT + REFUSED)
def test_mistake_in_a_file(write, line, advice):
    run = write(f'include "adamw.gin"\n\n{line}\n\n# The end.\nAdam.beta2 = 0.9\n')
    explanation, quoted = message_of(run).split("\n")
    assert explanation.startswith("run.gin, line 3: ")
    assert advice in explanation
    assert quoted == f"    {line}"


@pytest.mark.parametrize(("line", "advice"), UNPARSABLE + MISSPELT + REFUSED)
def test_mistake_in_a_binding(line, advice):
    message = message_of("adamw.gin", bindings=["Adam.beta2 = 0.9", line])
    assert message.startswith(f"binding `{line}`: ")
    assert advice in message


@pytest.mark.parametrize(
    ("item", "advice"), [("@Adma()", "`Adam`"), ("true", "Write True"), ("1/4", "Write 0.25")]
)
def test_mistake_inside_a_long_value_names_its_own_line(write, item, advice):
    message = message_of(write(f"x = [\n  1,\n  {item}\n\n  # Last.\n]\n"))
    assert message.startswith("run.gin, line 3: ")
    assert advice in message


def test_refused_value_is_traced_through_macros(write):
    message = message_of(write('optimizer = @SGD()\nA = "0.1"\nB = %A\nSGD.learning_rate = %B'))
    assert message.startswith("run.gin, line 2: SGD: learning_rate")


def test_refusal_is_traced_to_the_right_scope(write):
    run = write("""\
        optimizer = @Grafted()
        Grafted.magnitude_opt = @a/Adam()
        Grafted.direction_opt = @b/Adam()
        Adam.beta1 = 0.5
        b/Adam.beta1 = 2.0
        a/Adam.beta1 = 0.7""")
    assert message_of(run).startswith("run.gin, line 5: Adam: beta1")


def test_refusal_is_traced_through_a_singleton(write):
    run = write("optimizer = @a/singleton()\nsingleton.constructor = @Adam\nAdam.beta1 = 2.0")
    assert message_of(run).startswith("run.gin, line 3: Adam: beta1")


@pytest.mark.parametrize("name", ["GradientClip", "GradientClipOptimizer"])
def test_refusal_is_traced_under_either_name_of_a_class(write, name):
    run = write(f"optimizer = @{name}()\n{name}.opt = @SGD()\n{name}.grad_clip = -1")
    assert message_of(run).startswith("run.gin, line 3: GradientClip: grad_clip")


def test_conflict_is_blamed_on_the_later_binding():
    message = message_of("vit_s16.gin", bindings=["Cosine.warmup_fraction = 0.1"])
    assert message.startswith("binding `Cosine.warmup_fraction = 0.1`: Cosine: ")


def test_advice_is_given_once():
    assert message_of("sgd.gin", bindings=["SGD.learning_rate = '1'"]).count("quotes") == 1


def test_missing_argument_points_at_a_misspelt_scope(write):
    message = message_of(write("optimizer = @outer/AGC()\noutre/AGC.opt = @SGD()"))
    assert "`outre/AGC.opt` (run.gin, line 2) is for another scope" in message


def test_misspelt_macros(write):
    assert "Did you mean `optimizer`?" in message_of(write("optimiser = @SGD()"))
    run = write("RATE = 0.1\noptimizer = @SGD()\nSGD.learning_rate = %RATES")
    assert "Did you mean `%RATE`?" in message_of(run)


def test_cycle_through_several_classes(write):
    run = write('include "nfnet.gin"\nWeightDecay.opt = @AGC()')
    assert "@optimizers.AGC() -> @optimizers.WeightDecay() -> @AGC()" in message_of(run)


def test_cycle_through_a_singleton(write):
    run = write("optimizer = @a/singleton()\nsingleton.constructor = @AGC\nAGC.opt = %optimizer")
    assert "%optimizer -> @a/singleton() -> @AGC -> %optimizer" in message_of(run)


def test_cycle_through_python_code(write, own_registry):
    clip = gin.get_configurable("optimizers.AGC")
    gin.external_configurable(lambda: clip(), "make_inner", "lab")
    message = message_of(write("optimizer = @AGC()\nAGC.opt = @make_inner()"))
    assert "cycle AGC -> make_inner -> AGC" in message


def test_other_exceptions_keep_their_type_and_gain_the_place(write, own_registry):
    gin.external_configurable(lambda: 1 / 0, "broken", "lab")
    with pytest.raises(ZeroDivisionError) as caught:
        load(write("\noptimizer = @broken()"))
    assert str(caught.value) == "division by zero"
    assert caught.value.__notes__[0].startswith("run.gin, line 2: ")


def nested(depth):
    wrappers = [f"s{i}/GradientClip" for i in range(depth - 1)]
    targets = ["optimizer", *(f"{wrapper}.opt" for wrapper in wrappers)]
    return [f"{target} = @{name}()" for target, name in zip(targets, [*wrappers, "SGD"])]


def test_optimizers_nest_64_deep():
    optimizer = load(bindings=nested(64))
    for _ in range(63):
        optimizer = optimizer.opt
    assert optimizer == SGD()
    assert "References are nested deeper than 64." in message_of(bindings=nested(65))


def test_macros_that_double_at_each_level_are_refused():
    doubling = [f"m{i + 1} = [%m{i}, %m{i}]" for i in range(50)]
    message = message_of(bindings=["m0 = 1", *doubling, "optimizer = %m50"])
    assert "more than 10,000 references" in message


def test_bindings_may_be_one_string_an_iterator_or_none():
    assert load("adam.gin", bindings="Adam.beta1 = 0.5") == Adam(beta1=0.5)
    assert load("adam.gin", bindings=iter(["Adam.beta1 = 0.5\r\n"])) == Adam(beta1=0.5)
    assert load("adam.gin", bindings=None) == Adam()


def test_arguments_of_the_wrong_type():
    assert "Write load(*files)" in message_of(["adam.gin"])
    assert "got None" in message_of(None)
    assert "bindings must be strings" in message_of("adam.gin", bindings={"Adam.beta1": 0.5})
    assert "bindings must be strings" in message_of("adam.gin", bindings=[0.5])
