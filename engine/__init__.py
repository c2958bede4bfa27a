"""The engine of Two Rooms Lab. It computes and never prints."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.planning.agent import Agent
    from engine.planning.batch_agent import BatchAgent

__all__ = ["Agent", "BatchAgent"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # The agents need torch, which takes a second to load and which `lab --help` must not wait for.
    if name == "Agent":
        from engine.planning.agent import Agent

        return Agent
    if name == "BatchAgent":
        from engine.planning.batch_agent import BatchAgent

        return BatchAgent
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
