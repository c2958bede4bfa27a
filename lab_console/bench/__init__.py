"""The benchmarks of `lab bench`. Each section is a module whose `run_benchmarks(device)` yields `Measurement`s."""
