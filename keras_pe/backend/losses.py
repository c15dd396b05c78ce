"""Cross-entropy straight from the logits, the largest tensor of a training step."""

from typing import Any

from keras import ops

from keras_pe.backend.memory import chunks, large_empty
from keras_pe.backend.operations import indices
from keras_pe.backend.tensors import NAME, Tensor

if NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "torch":
    import torch

    class _Fused(torch.autograd.Function):
        """Autograd would make six tensors of the logits' size. This makes only the gradient."""

        @staticmethod
        def forward(context: Any, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
            context.save_for_backward(logits, labels)
            context.smoothing, scores = smoothing, []
            for part, chosen in chunks(logits, labels):
                log_probs = torch.log_softmax(part, -1)
                scores.append(_expected(log_probs, log_probs.gather(-1, chosen), smoothing))
            return -torch.cat(scores)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
            (logits, labels), smoothing = context.saved_tensors, context.smoothing
            error, weights = large_empty(logits.shape, logits), upstream[:, None]
            error = torch.empty_like(logits) if error is None else error
            for part, weight, out in chunks(logits, weights, error):
                torch.softmax(part, -1, out=out).sub_(smoothing / part.shape[-1]).mul_(weight)
            return error.scatter_add_(-1, labels, weights * (smoothing - 1)), None, None


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The loss of each integer label, which must be in range."""
    labels = ops.expand_dims(labels, -1)
    if NAME == "torch":
        rows = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1, 1).long()
        return _Fused.apply(*rows, smoothing).reshape(labels.shape[:-1])
    if NAME != "tensorflow":
        return _loss(logits, labels, smoothing)[0]

    @tf.custom_gradient
    def without_scatter(logits: Tensor) -> Any:
        # TensorFlow's own gradient scatters into one more tensor of the logits' size.
        (loss, total), classes = _loss(logits, labels, smoothing), logits.shape[-1]

        def backward(upstream: Tensor) -> Tensor:
            chosen = ops.cast(ops.equal(indices(classes), labels), logits.dtype)
            wanted = chosen * (1 - smoothing) + smoothing / classes
            return upstream[..., None] * (ops.exp(logits - total[..., None]) - wanted)

        return loss, backward

    return without_scatter(logits)


def _loss(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The loss, and the logarithm of the softmax's divisor."""
    total, chosen = ops.logsumexp(logits, axis=-1), ops.take_along_axis(logits, labels, axis=-1)
    return total - _expected(logits, chosen, smoothing), total


def _expected(scores: Tensor, chosen: Tensor, smoothing: float) -> Tensor:
    """The mean score under the smoothed label."""
    chosen = chosen[..., 0]
    return chosen + smoothing * (ops.mean(scores, axis=-1) - chosen) if smoothing else chosen
