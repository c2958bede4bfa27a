"""The optimizer of all training loops."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

BETAS = (0.9, 0.98)
EPSILON = 1e-8


class FusedAdam:
    """`clip_grad_norm_`, a fused `torch.optim.Adam` step and `zero_grad`, bit for bit. A CUDA graph can capture it.

    `torch.optim.Optimizer` imports TorchDynamo, which takes seconds, and its bookkeeping costs more than the
    update of a small model. `state` has the same layout as there.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        betas: tuple[float, float] = BETAS,
        max_gradient_norm: float | None = 1.0,
    ) -> None:
        self.parameters = list(parameters)
        self.betas = betas
        self.max_gradient_norm = max_gradient_norm
        self.state: dict[Tensor, dict[str, Tensor]] = {}

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor) -> None:
        """Update the parameters that have a gradient, and clear the gradients."""
        parameters: list[Tensor] = []
        gradients, states = [], []
        for parameter in self.parameters:
            if (gradient := parameter.grad) is not None:
                parameter.grad = None
                parameters.append(parameter)
                gradients.append(gradient)
                states.append(self.state.get(parameter) or self._initialize_state(parameter))
        if not parameters:
            return
        if self.max_gradient_norm is not None:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            torch._foreach_mul_(gradients, (self.max_gradient_norm / (norm + 1e-6)).clamp(max=1))
        means, variances, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        adam(
            params=parameters,
            grads=gradients,
            exp_avgs=means,
            exp_avg_sqs=variances,
            max_exp_avg_sqs=[],
            state_steps=steps,
            fused=True,
            lr=learning_rate,
            beta1=self.betas[0],
            beta2=self.betas[1],
            eps=EPSILON,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )

    def move_state(self) -> None:
        """Move the state of each parameter to the device that the parameter is now on."""
        for parameter, state in self.state.items():
            state.update({key: tensor.to(parameter.device) for key, tensor in state.items()})

    def _initialize_state(self, parameter: Tensor) -> dict[str, Tensor]:
        self.state[parameter] = {
            "step": parameter.new_zeros((), dtype=torch.float32),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
        return self.state[parameter]
