"""How much of a GPU a share's job is told to take, and how much it may be seen to use."""

from __future__ import annotations

from schedload._model.units import MB

# A process's CUDA context is not within a framework's limit. On an H100 it takes about 500M.
_USUAL_CONTEXT = 768 * MB
_LARGEST_CONTEXT = 1280 * MB


def framework_limit(share: int) -> int:
    """In whole megabytes."""
    return max(share - _USUAL_CONTEXT, share // 4, MB) // MB * MB


def tolerated(share: int, processes: int) -> int:
    """The most that a job can be using, if all its processes together keep to that limit."""
    return max(share, framework_limit(share) + processes * _LARGEST_CONTEXT)
