"""Benchmarks and the soak. `python -m benchmarks` needs the peers and the real CLIs."""
