"""`ClipStats`, the result of a clipped backward pass."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class ClipStats:
    """The statistics of one call of `QuantileClipper.backward`.

    On a GPU, reading `threshold` or `nonfinite` waits for the step to finish. Reading the attributes below does not.

    Attributes:
        norms: The L2 norm of each sample's gradient before clipping, over all trainable parameters of the model and
            without a `GradScaler`'s scale. Shape (batch,).
        threshold_tensor: `threshold` as a scalar tensor on the device of `norms`.
        general: The sorted names of the parameters that took the fallback path, which runs autograd once per sample.
            `register_rule` moves a layer's parameters to the fast path.

    Examples:
        >>> import torch
        >>> from qstrong import QuantileClipper
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.PReLU())
        >>> stats = QuantileClipper(model).backward(model(torch.randn(8, 2)).sum(1))
        >>> stats.norms.shape, stats.nonfinite, stats.general
        (torch.Size([8]), (), ('1.weight',))
    """

    norms: Tensor
    threshold_tensor: Tensor
    general: tuple[str, ...]

    @property
    def threshold(self) -> float:
        """The clipping threshold: the `quantile` of the finite norms of the batch or window, or NaN without any."""
        return self.threshold_tensor.item()

    @property
    def nonfinite(self) -> tuple[int, ...]:
        """The indices of the samples whose gradient was infinite or NaN."""
        return tuple((~self.norms.isfinite()).nonzero()[:, 0].tolist())
