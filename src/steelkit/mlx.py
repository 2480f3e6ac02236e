"""Speed up MLX on a CPU, and so mlx-lm, in one reversible call."""

from steelkit._extras import require

require("mlx", "mlx")

from steelkit import _mlx  # noqa: E402

__all__ = ["accelerate", "restore"]


def accelerate() -> None:
    """Have MLX's own functions run on steelkit's kernels, on the CPU, wherever those are faster.

    This replaces products, attention, norms, `rope`, reductions and scans in `mlx.core`, in
    `mlx.core.fast` and among the methods of arrays, for all threads. Results keep their shapes and
    dtypes, but are computed at once. A call stays MLX's if it is small, is for a GPU, is under a
    transform such as `mx.grad` or `mx.compile`, or has arguments that steelkit does not take.

    >>> import mlx.core as mx, steelkit.mlx
    >>> steelkit.mlx.accelerate()
    >>> (mx.ones((256, 256)) @ mx.ones((256, 256)))[0, 0]
    array(256, dtype=float32)
    >>> steelkit.mlx.restore()
    """
    _mlx.accelerate()


def restore() -> None:
    """Undo `accelerate`.

    >>> import mlx.core as mx, steelkit.mlx
    >>> stock = mx.matmul
    >>> steelkit.mlx.accelerate()
    >>> steelkit.mlx.restore()
    >>> mx.matmul is stock
    True
    """
    _mlx.restore()
