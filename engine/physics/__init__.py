"""The numerical models behind the explainers: optics, stochastic optimal control and MPPI, all sums over paths."""
