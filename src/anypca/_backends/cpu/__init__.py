"""NumPy on the CPU: threads, tiles and LAPACK."""
