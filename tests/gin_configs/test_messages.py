"""A mistake is reported with its place, its cause and what to write."""

import gin
import hypothesis
import pytest
from hypothesis import strategies as st

from gin_configs import load
from learned_opt_base.extend import misfit
from optimizers import SGD, Adam

pytestmark = pytest.mark.filterwarnings("error")

UNPARSABLE = [
    ("Adam.bias_correction = true", "`true` is not a gin value. Write True."),
    ("Adam.bias_correction = FALSE", "Write False."),
    ("Adam.moment_dtype = null", "Write None."),
    ("Adam.beta1 = 1/3", "gin does no arithmetic. Write the result."),
    ("Adam.beta1 = (1 + 1) / 4", "gin does no arithmetic."),
    ("Adam.epsilon = 10^-8", "gin does no arithmetic."),
    ("Adam.epsilon = 9**9**9**9", "gin does no arithmetic."),
    ('WeightDecay.mask = [("a/b", 1/2)]', "gin does no arithmetic."),
    ("Adam.learning_rate = %RATE * 2", "gin does no arithmetic."),
    ("Adam.learning_rate = -%RATE", "gin cannot negate a macro"),
    ("Adam.beta1 = 0,9", "The decimal mark is a point. Write 0.9."),
    ("Adam.epsilon = 1,5e-8", "The decimal mark is a point. Write 1.5e-8."),
    ("Cosine.warmup_steps = 10,000", "Write 10000, or 10.000."),
    ("Cosine.warmup_steps = 10k", "gin cannot parse this"),
    ("WeightDecay.mode = l2", 'Write "l2" for a string, %l2 for a macro'),
    ("WeightDecay.opt = Adam()", "or @Adam() for an instance."),
    ("WeightDecay.opt = @Adam(1e-3)", "A reference takes no arguments. Write @Adam()"),
    ("Adam.beta1: 0.9", "Write `name = value`"),
    ("Adam.beta1 0.9", "Write `name = value`"),
    ("Adam.beta1 =", "gin cannot parse this"),
    ("Adam.beta1 = 0.9 // momentum", "gin cannot parse this"),
    ("Stair.steps = [10, 20", "A bracket is never closed."),
    ("Stair.steps = [10, 20)", "Expected ',' or ']'."),
    ("Stair.steps = 10]", "gin cannot parse this"),
    ("Stair.steps = [10 20]", "gin cannot parse this: Expected ',' or ']'."),
    ("Stair.steps = {[1]: 2}", "unhashable"),
    ('WeightDecay.mode = "l2', "A quotation mark is never closed."),
    ("// a comment", "`# comment`"),
    ("include base.gin", '`include "file.gin"`'),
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
    ("Adam.lr = 0.1", "Adam takes learning_rate, beta1, beta2,"),
    ("import optimisers", "No module named 'optimisers'."),
    ("from __gin__ import dynamic", "Unrecognized __gin__ feature"),
    ("Adam.beta1 = %BETA", "The macro %BETA is never defined. Add `BETA = ...`."),
    ("Adam.beta1 = %gin.REQUIRED", "marked as required"),
]
REFUSED = [
    ("Adam.beta1 = 1.0", "Adam: beta1 must be a number in [0, 1), got 1.0."),
    ('Adam.learning_rate = "1e-3"', "without quotes: 1e-3."),
    ("Cosine.peak = '0.1'", "without quotes: 0.1."),
    ('Adam.bias_correction = "false"', "must be True or False, got 'false'."),
    ('WeightDecay.mask = [(".*", "2")]', "without quotes: 2."),
    ('WeightDecay.opt = "@Adam()"', "must be an Optimizer, got '@Adam()'."),
    ('WeightDecay.mode = "decupled"', "must be one of 'decoupled'"),
    ("WeightDecay.opt = @Adam", "@Adam() in gin."),
    ("Adam.learning_rate = @Cosine", "@Cosine() in gin."),
    ("WeightDecay.mask = @Weights", "@Weights() in gin."),
    ("optimizer = @Adam", "@Adam() in gin."),
    ('optimizer = "Adam"', "must be an Optimizer, got 'Adam'"),
    ("optimizer = @Cosine()", "`optimizer` must be an Optimizer"),
    ("WeightDecay.opt = @AGC()", "AGC needs `opt`. Add `AGC.opt = ...`."),
    ("WeightDecay.opt = @inner/AGC()", "Add `inner/AGC.opt = ...`."),
    ("WeightDecay.opt = @WeightDecay()", "cycle WeightDecay -> WeightDecay."),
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
    ("item", "advice"), [("@Adma()", "`Adam`"), ("true", "Write True"), ("1/4", "no arithmetic")]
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


def test_refusal_is_traced_by_its_arguments_and_not_its_words(write, own_registry):
    @gin.configurable(module="lab")
    class Picky(Adam):
        def validate(self):
            raise misfit(self, "beta2 is fine, but the other one is not", "beta1")

    run = write("optimizer = @Picky()\nPicky.beta1 = 0.5\nPicky.beta2 = 0.5")
    assert message_of(run).startswith("run.gin, line 2: Picky: beta2 is fine")


@pytest.mark.parametrize("register", [gin.configurable, gin.register])
def test_plain_error_of_a_users_class_shows_where_its_arguments_were_set(
    write, own_registry, register
):
    @register(module="lab")
    class Strict(SGD):
        def __init__(self, rate, other=1):
            raise ValueError("too fast")

    run = write("RATE = 9\noptimizer = @AGC()\nAGC.opt = @Strict()\nStrict.rate = %RATE")
    assert message_of(run) == (
        "run.gin, line 3: While building Strict with `rate` (run.gin, line 1): too fast\n"
        "    AGC.opt = @Strict()"
    )


def test_argument_marked_required_in_a_users_signature(own_registry):
    gin.external_configurable(lambda rate=gin.REQUIRED: SGD(rate), "make", "lab")
    assert "Add `make.rate = ...`." in message_of(bindings=["optimizer = @make()"])


TOKENS = [*"=@%()[]{},:'\"\\#-/.$ \t\n\0", "optimizer", "Adam", "beta1", "1", "0.5", "include"]


@hypothesis.given(st.lists(st.sampled_from([*TOKENS, "Adam.beta1 = "]), max_size=8).map("".join))
def test_any_text_loads_or_is_refused_at_its_place(text):
    try:
        assert isinstance(load("adam.gin", bindings=text), Adam)
    except (ValueError, TypeError, OSError) as error:
        assert str(error).startswith("binding `")


@pytest.mark.parametrize("name", ["OPTIMIZER", "optimiser"])
def test_misspelt_optimizer_macro_is_named(write, name):
    message = message_of(write(f"RATE = 0.1\n{name} = @Adam()"))
    assert message.startswith("run.gin, line 2: Nothing defines the macro `optimizer`")
    assert f"Write `optimizer` in place of `{name}`." in message


def test_misspelt_macro(write):
    run = write("RATE = 0.1\noptimizer = @SGD()\nSGD.learning_rate = %RATES")
    assert "Did you mean `%RATE`?" in message_of(run)


def test_cycle_through_several_classes(write):
    run = write('include "nfnet.gin"\nWeightDecay.opt = @AGC()')
    assert "cycle AGC -> WeightDecay -> AGC." in message_of(run)


def test_cycle_through_a_singleton(write):
    run = write("optimizer = @a/singleton()\nsingleton.constructor = @AGC\nAGC.opt = %optimizer")
    assert "%optimizer -> singleton -> AGC -> %optimizer" in message_of(run)


def test_cycle_through_python_code(write, own_registry):
    clip = gin.get_configurable("optimizers.AGC")
    gin.external_configurable(lambda: clip(), "make_inner", "lab")
    message = message_of(write("optimizer = @AGC()\nAGC.opt = @make_inner()"))
    assert message.startswith("run.gin, line 2: make_inner contains itself")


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
    assert "load(*files" in message_of(["adam.gin"])
    assert "got (None,)" in message_of(None)
    assert "`name = value`" in message_of("adam.gin", bindings={"Adam.beta1": 0.5})
    assert "bindings must be strings" in message_of("adam.gin", bindings=[0.5])
