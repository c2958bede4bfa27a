"""Adam in the eigenbasis of each weight matrix's gradients: SOAP (Vyas et al., 2024), on the input side only.

The inputs of a trained layer are highly correlated. Adam scales each coordinate alone, so it is slow to learn from the
directions of small variance, which are those that tell a door from the wall beside it.
"""

import torch
from torch import Tensor, nn

from engine.models.optimizer import BETAS, FusedAdam

BASIS_INTERVAL = 20  # updates between two eigendecompositions
MAX_INPUT_SIZE = 512  # of a preconditioned matrix
STEP_GAIN = 4  # a rotated update tolerates this multiple of Adam's learning rate


class MatrixPreconditioner(nn.Module):
    """Rotates the gradient of one `weight` [outputs, inputs] for Adam, and Adam's update back."""

    covariance: Tensor  # [inputs, inputs]: a moving sum over the rows of the gradients
    basis: Tensor  # [inputs, inputs]: its eigenvectors
    step_count: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        input_size = weight.shape[1]
        self.rotated_update = nn.Parameter(torch.zeros_like(weight))  # Adam's parameter; zero between steps
        self.register_buffer("covariance", weight.new_zeros(input_size, input_size))
        self.register_buffer("basis", torch.eye(input_size).to(weight))
        self.register_buffer("step_count", torch.tensor(0))

    def rotate_gradient(self, gradient: Tensor, momentum: Tensor | None) -> None:
        """Set the gradient of `rotated_update`. If the basis changes, Adam's `momentum` is rotated with it."""
        self.covariance.addmm_(gradient.T, gradient, beta=BETAS[1])
        if int(self.step_count) % BASIS_INTERVAL == 0 and self.covariance.isfinite().all():
            basis = torch.linalg.eigh(self.covariance.double()).eigenvectors.to(gradient)
            if momentum is not None:
                momentum.copy_(momentum @ self.basis.T @ basis)
            self.basis.copy_(basis)
        self.step_count += 1
        self.rotated_update.grad = gradient @ self.basis

    def apply_update(self, weight: Tensor, learning_rate: float) -> None:
        """Add Adam's update to `weight`. It is clipped, since the second moments lag behind a new basis."""
        weight.addmm_(self.rotated_update.clamp_(-learning_rate, learning_rate), self.basis.T, alpha=STEP_GAIN)
        self.rotated_update.zero_()


class PreconditionedAdam:
    """Optimizes the trainable parameters of `model`. Only the weights of linear layers are preconditioned."""

    def __init__(self, model: nn.Module, is_enabled: bool = True) -> None:
        linear_weights = {module.weight for module in model.modules() if is_enabled and isinstance(module, nn.Linear)}
        self._matrices: list[nn.Parameter] = []
        other_parameters: list[nn.Parameter] = []
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            is_matrix = parameter in linear_weights and parameter.shape[1] <= MAX_INPUT_SIZE
            (self._matrices if is_matrix else other_parameters).append(parameter)
        self._preconditioners = [MatrixPreconditioner(matrix) for matrix in self._matrices]
        self.modules = nn.ModuleDict({"model": model, "preconditioners": nn.ModuleList(self._preconditioners)})
        self.adam = FusedAdam([*other_parameters, *self.modules["preconditioners"].parameters()])

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Update the parameters that have a gradient, and clear the gradients."""
        for matrix, preconditioner in zip(self._matrices, self._preconditioners, strict=True):
            if matrix.grad is not None:
                momentum = self.adam.state.get(preconditioner.rotated_update, {}).get("exp_avg")
                preconditioner.rotate_gradient(matrix.grad, momentum)
                matrix.grad = None
        self.adam.step(learning_rate)
        for matrix, preconditioner in zip(self._matrices, self._preconditioners, strict=True):
            preconditioner.apply_update(matrix, learning_rate)
