"""Cross-entropy straight from the logits, the largest tensor of a training step."""

from typing import Any

from keras import ops

from keras_pe.backend.tensors import NAME, Tensor

if NAME == "torch":
    import torch

    class _Fused(torch.autograd.Function):
        """Autograd would make six tensors of the logits' size. This makes two."""

        @staticmethod
        def forward(context: Any, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
            log_probs = torch.log_softmax(logits, -1)
            context.save_for_backward(log_probs, labels)
            context.smoothing = smoothing
            return -_expected(log_probs, log_probs.gather(-1, labels), smoothing)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
            (log_probs, labels), smoothing = context.saved_tensors, context.smoothing
            error = log_probs.exp().sub_(smoothing / log_probs.shape[-1])
            error.scatter_add_(-1, labels, torch.full_like(error[..., :1], smoothing - 1))
            return error.mul_(upstream[..., None]), None, None


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The loss of each integer label, which must be in range."""
    labels = ops.expand_dims(labels, -1)
    if NAME == "torch":
        return _Fused.apply(logits, labels.long(), smoothing)
    chosen = ops.take_along_axis(logits, labels, axis=-1)
    return ops.logsumexp(logits, axis=-1) - _expected(logits, chosen, smoothing)


def _expected(scores: Tensor, chosen: Tensor, smoothing: float) -> Tensor:
    """The mean score under the smoothed label."""
    chosen = chosen[..., 0]
    return chosen + smoothing * (ops.mean(scores, axis=-1) - chosen) if smoothing else chosen
