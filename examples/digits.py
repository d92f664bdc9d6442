"""The handwritten digits that ship with scikit-learn, and a convolutional network for them."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from learned_opt_base import Optimizer


class Digits(NamedTuple):
    images: jax.Array  # (examples, 8, 8, 1), from 0 to 1
    labels: jax.Array

    def take(self, which: jax.Array) -> "Digits":
        return Digits(self.images[which], self.labels[which])

    def sample(self, key: jax.Array, size: int) -> "Digits":
        return self.take(jax.random.randint(key, (size,), 0, len(self.labels)))


def load() -> tuple[Digits, Digits]:
    """1,347 digits to train on and 450 to test on."""
    data = load_digits()
    images = data.images[..., None].astype("float32") / 16
    train_images, test_images, train_labels, test_labels = map(
        jnp.asarray, train_test_split(images, data.target, stratify=data.target, random_state=0)
    )
    return Digits(train_images, train_labels), Digits(test_images, test_labels)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        for layer, features in enumerate([16, 64]):
            x = nn.Conv(features, (3, 3), use_bias=False, name=f"conv_{layer}")(x)
            x = nn.BatchNorm(not training, momentum=0.9, name=f"norm_{layer}")(x)
            x = nn.avg_pool(nn.relu(x), (2, 2), strides=(2, 2))
        x = nn.relu(nn.Dense(128, name="hidden")(x.reshape(len(x), -1)))
        return nn.Dense(10, name="head")(x)


@jax.jit
def init_model(key: jax.Array) -> tuple[Any, Any]:
    """Fresh parameters and batch statistics."""
    variables = ConvNet().init(key, jnp.zeros((1, 8, 8, 1)))
    return variables["params"], variables["batch_stats"]


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


@jax.jit(donate_argnames="state")
def train_step(opt: Optimizer, state: Any, data: Digits, step: int) -> tuple[Any, jax.Array]:
    """One update and its loss. The batch depends only on `step`, so a resumed run repeats it."""
    batch_key, opt_key = jax.random.split(jax.random.key(step))
    batch = data.sample(batch_key, 64)

    def loss_and_stats(params: Any) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": opt.get_state(state)}
        logits, new = ConvNet().apply(variables, batch.images, training=True, mutable="batch_stats")
        return cross_entropy(logits, batch.labels), new["batch_stats"]

    (loss, stats), grad = jax.value_and_grad(loss_and_stats, has_aux=True)(opt.get_params(state))
    return opt.update(state, grad, model_state=stats, key=opt_key, loss=loss), loss


@jax.jit
def accuracy(params: Any, batch_stats: Any, data: Digits) -> jax.Array:
    logits: Any = ConvNet().apply({"params": params, "batch_stats": batch_stats}, data.images)
    return jnp.mean(jnp.argmax(logits, axis=1) == data.labels)
