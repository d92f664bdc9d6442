from learned_opt_base import Context, LearningRate, Tree, UpdateRule
from learned_opt_base.extend import builtin


@builtin
class SGD(UpdateRule):
    """Stochastic gradient descent (Robbins and Monro 1951): `p -= learning_rate * g`.

    Args:
        learning_rate: A number, a `Schedule` or a function of the step.
    """

    learning_rate: LearningRate = 0.01

    def direction(self, slots: None, grad: Tree, params: Tree, ctx: Context) -> tuple[Tree, None]:
        return grad, slots
