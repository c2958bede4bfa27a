"""Planning from images alone: cost functions, planners, model predictive control (MPC), and the agents."""
