"""The optimizer: Muon for matrices, since it learns far more than Adam from a short run, and Adam for vectors.

torch.optim.Muon is not used because it always computes in bfloat16, which many CPUs can only emulate.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

_MUON_LR = 0.02
_MUON_WEIGHT_DECAY = 0.05
_ADAM_LR = 0.01
_MOMENTUM = 0.9  # Muon's momentum, and Adam's first beta
_ADAM_BETA2 = 0.99
# These two are from Jordan et al., "Muon" (2024).
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5


class Optimizer:
    """Updates the parameters in place. The keys of `state` are stored in the run's checkpoint."""

    def __init__(self, parameters: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self.state = {f"momentum.{name}": torch.zeros_like(tensor) for name, tensor in parameters.items()}
        self.state |= {
            f"squares.{name}": torch.zeros_like(tensor) for name, tensor in parameters.items() if tensor.ndim == 1
        }
        self._parameters = parameters
        self._dtype = dtype

    def step(self, step_number: int, lr_scale: float) -> None:
        """Applies and clears the gradients. `step_number` counts from 1, and `lr_scale` scales both learning rates."""
        with torch.no_grad():
            for name, tensor in self._parameters.items():
                gradient = tensor.grad
                assert gradient is not None
                tensor.grad = None
                momentum = self.state[f"momentum.{name}"].lerp_(gradient, 1 - _MOMENTUM)
                if tensor.ndim == 2:
                    update = _orthogonalize(gradient.lerp_(momentum, _MOMENTUM), self._dtype)
                    lr = lr_scale * _MUON_LR
                    aspect_ratio = max(1, len(tensor) / tensor.shape[1])
                    tensor.mul_(1 - lr * _MUON_WEIGHT_DECAY).sub_(update, alpha=lr * aspect_ratio**0.5)
                else:
                    squares = self.state[f"squares.{name}"].lerp_(gradient.square(), 1 - _ADAM_BETA2)
                    denominator = (squares / (1 - _ADAM_BETA2**step_number)).sqrt() + 1e-12
                    tensor.sub_(momentum / denominator, alpha=lr_scale * _ADAM_LR / (1 - _MOMENTUM**step_number))


def _orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings every singular value near 1, by Newton-Schulz iterations."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    is_tall = len(matrix) > matrix.shape[1]
    wide: Tensor = ((matrix.T if is_tall else matrix) / (matrix.norm() + 1e-12)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if is_tall else wide
