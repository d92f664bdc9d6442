"""Records runs of PyTorch, which the suite does not depend on.

Where torch is installed, `python tests/data/write_torch.py` writes both `torch_*.json` again.
"""

import copy
import json
from pathlib import Path

import torch

STEPS = 5


def complex_runs():
    """Adam and SGD with momentum, on two complex leaves and a real one."""
    x, y, weight, bias = (
        torch.randn(shape, dtype=torch.complex64) for shape in [(6, 3), (6, 2), (3, 2), (2,)]
    )
    start = {"weight": weight, "bias": bias, "gain": torch.tensor(0.8)}

    def run(name, **settings):
        params = {path: leaf.clone().requires_grad_() for path, leaf in start.items()}
        optimizer = getattr(torch.optim, name)(params.values(), **settings)
        losses, after = [], []
        for _ in range(STEPS):
            optimizer.zero_grad()
            error = x @ params["weight"] + params["bias"] - y
            loss = error.abs().square().mean() * params["gain"] ** 2
            loss.backward()
            optimizer.step()
            losses.append(loss)
            after.append(copy.deepcopy(params))
        return {"settings": settings, "loss_before_each_step": losses, "after_each_step": after}

    return {
        "loss": "mean(abs(x @ weight + bias - y) ** 2) * gain ** 2",
        "x": x,
        "y": y,
        "params": start,
        "Adam": run("Adam", lr=0.05),
        "SGD": run("SGD", lr=0.02, momentum=0.9),
    }


def adamw_run():
    """What an AdamW saves after some steps, and the steps that it then takes."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, (0.8, 0.95), 1e-4, weight_decay=0.3)

    def step():
        optimizer.zero_grad()
        (model(torch.randn(8, 3)) - torch.randn(8, 2)).square().mean().backward()
        optimizer.step()
        grad = {name: param.grad for name, param in model.named_parameters()}
        return copy.deepcopy({"grad": grad, "params": model.state_dict()})

    params = [step() for _ in range(STEPS)][-1]["params"]
    saved = copy.deepcopy(optimizer.state_dict())
    return {"params": params, "state_dict": saved, "next_steps": [step() for _ in range(STEPS)]}


def as_json(tensor):
    if tensor.is_complex():
        return {"real": tensor.real.tolist(), "imag": tensor.imag.tolist()}
    return tensor.tolist()


if __name__ == "__main__":
    for name, record in [("torch_complex", complex_runs), ("torch_adamw", adamw_run)]:
        torch.manual_seed(0)
        text = json.dumps({"torch": torch.__version__, **record()}, default=as_json)
        Path(__file__).with_name(f"{name}.json").write_text(text + "\n")
