"""The model that the Rust program runs."""

import torch

torch.manual_seed(0)
torch.set_num_threads(1)
model = torch.nn.Linear(8, 3)


@torch.no_grad()
def predict(inputs: torch.Tensor, outputs: torch.Tensor) -> None:
    """Writes the predictions into `outputs`. Both tensors are the caller's own memory."""
    torch.addmm(model.bias, inputs, model.weight.T, out=outputs)


def parameters() -> tuple[torch.Tensor, torch.Tensor]:
    return model.weight.detach(), model.bias.detach()
